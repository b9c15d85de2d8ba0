# Every role, for NVIDIA GPUs. CUDA 13.0 comes with torch's wheels. The host needs a driver of version 580 or later.
#   docker build -f deploy/docker/gpu.Dockerfile -t oarlock-gpu .
FROM python:3.11-slim
# vLLM compiles a few kernels when it first runs. KubeRay's probes use wget.
# Without the verbs libraries, NCCL would use TCP between nodes. ibverbs-utils has `ibv_devinfo`, to check the link.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget libibverbs1 ibverbs-providers ibverbs-utils \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir "/source[gpu,ray]" && rm -rf /source
RUN useradd --create-home --uid 1000 oarlock && install -d -o oarlock /state /shared
USER 1000
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# NVIDIA's container runtime then refuses an older driver when the container starts, and says so.
ENV NVIDIA_REQUIRE_CUDA="cuda>=13.0"
ENTRYPOINT ["oarlock"]
