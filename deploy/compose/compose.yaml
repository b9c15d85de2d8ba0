# One machine with eight GPUs: a learner on four, and two replicas on two each. See docs/deploying.md.
name: oarlock

x-service: &service
  restart: unless-stopped
  init: true
  user: ${OARLOCK_USER:-1000}
  environment: &environment
    OARLOCK_CLUSTER: orchestrator:7400
    OARLOCK_CREDENTIALS: /credentials
    HOME: /shared/home
    HF_TOKEN:
  volumes:
    - "${OARLOCK_KEYS:?Run `oarlock credentials keys`, and give that folder}/service:/credentials:ro"
    - &shared "${OARLOCK_SHARED:?Give a folder for data, models and runs}:/shared"
  working_dir: /shared
  # For the step under way, and a checkpoint.
  stop_grace_period: 11m
  healthcheck:
    test: [CMD, wget, --quiet, --no-check-certificate, --output-document=-, "https://127.0.0.1:7401/healthz"]
    timeout: 15s

x-light: &light
  image: oarlock-light
  build: {context: ../.., dockerfile: deploy/docker/light.Dockerfile}

x-gpu: &gpu
  image: oarlock-gpu
  build: {context: ../.., dockerfile: deploy/docker/gpu.Dockerfile}
  shm_size: 16gb
  ulimits: {memlock: -1}  # NCCL locks its buffers in memory.
  depends_on: [orchestrator]
  # Each service takes its own from these, by CUDA_VISIBLE_DEVICES.
  deploy:
    resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}

services:
  orchestrator:
    <<: [*service, *light]
    hostname: orchestrator
    command: [service, orchestrator, --host=0.0.0.0, --port=7400, --metrics-port=7401, --state-dir=/shared/cluster]
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7401:7401"]

  learner:
    <<: [*service, *gpu]
    command: [service, learner, --host=0.0.0.0, --metrics-port=7401]
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${OARLOCK_LEARNER_GPUS:-0,1,2,3}

  rollout:
    <<: [*service, *gpu]
    command: [service, rollout, --host=0.0.0.0, --metrics-port=7401]
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${OARLOCK_ROLLOUT_GPUS:-4,5}

  rollout-2:
    <<: [*service, *gpu]
    command: [service, rollout, --host=0.0.0.0, --metrics-port=7401]
    environment:
      <<: *environment
      CUDA_VISIBLE_DEVICES: ${OARLOCK_ROLLOUT_2_GPUS:-6,7}

  reward:
    <<: [*service, *light]
    command: [service, reward, --host=0.0.0.0, --metrics-port=7401]
    depends_on: [orchestrator]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    user: ${OARLOCK_USER:-1000}
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/shared/prometheus]
    volumes:
      - ../prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ${OARLOCK_KEYS}/read:/etc/prometheus/credentials:ro
      - *shared
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/oarlock.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/oarlock.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/oarlock.json:ro
    ports: ["127.0.0.1:3000:3000"]
