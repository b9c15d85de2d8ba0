# promtool test rules alerts.test.yml
# Each alert is quiet at first, and then fires for the job `bad` alone.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="oarlock", role="orchestrator"}', values: '1x9 0x9'}
    alert_rule_test:
      - {alertname: OarlockOrchestratorDown, eval_time: 11m}
      - alertname: OarlockOrchestratorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: oarlock, role: orchestrator, severity: critical}
            exp_annotations: {summary: "The orchestrator does not answer."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_seconds_since_commit{job_id="bad"}', values: '0+60x40'}
      - {series: 'oarlock_seconds_since_commit{job_id="slow"}', values: '0+60x40'}
      - {series: 'oarlock_seconds_since_commit{job_id="good"}', values: '5x40'}
      - {series: 'oarlock_step_seconds{job_id="bad"}', values: '10x40'}
      - {series: 'oarlock_step_seconds{job_id="slow"}', values: '3000x40'}
      - {series: 'oarlock_step_seconds{job_id="good"}', values: '10x40'}
    alert_rule_test:
      - {alertname: OarlockJobStalled, eval_time: 29m}
      - alertname: OarlockJobStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: critical}
            exp_annotations: {summary: "Job bad has stopped taking steps."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_seconds_since_commit{job_id="bad"}', values: '0+60x250'}
      - {series: 'oarlock_step_seconds{job_id="bad"}', values: '0x250'}
    alert_rule_test:
      - {alertname: OarlockJobStalled, eval_time: 239m}
      - alertname: OarlockJobStalled
        eval_time: 250m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: critical}
            exp_annotations: {summary: "Job bad has stopped taking steps."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_tokens_per_second{job_id="bad"}', values: 'NaN 100x238 10x60'}
      - {series: 'oarlock_tokens_per_second{job_id="good"}', values: 'NaN 100x299'}
      - {series: 'oarlock_tokens_total{job_id="bad"}', values: '0+6000x239 1434600+600x60'}
      - {series: 'oarlock_tokens_total{job_id="good"}', values: '0+6000x300'}
      - {series: 'oarlock_step_seconds{job_id="bad"}', values: '0 60x299'}
      - {series: 'oarlock_step_seconds{job_id="good"}', values: '0 60x299'}
    alert_rule_test:
      - {alertname: OarlockThroughputFalling, eval_time: 240m}
      - alertname: OarlockThroughputFalling
        eval_time: 300m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: warning}
            exp_annotations: {summary: "Job bad trains under half as many tokens as it did."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_replicas{job_id="bad"}', values: '1x5 0x15'}
      - {series: 'oarlock_replicas{job_id="good"}', values: '1x20'}
      - {series: 'oarlock_replicas{job_id="sft"}', values: '0x20'}
      - {series: 'oarlock_replicas_wanted{job_id="bad"}', values: '1x20'}
      - {series: 'oarlock_replicas_wanted{job_id="good"}', values: '1x20'}
      - {series: 'oarlock_replicas_wanted{job_id="sft"}', values: '0x20'}
    alert_rule_test:
      - {alertname: OarlockNoReplicas, eval_time: 10m}
      - alertname: OarlockNoReplicas
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: critical}
            exp_annotations: {summary: "Job bad has no rollout replica."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_logprob_gap{job_id="bad"}', values: '0.02x5 0.2x15'}
      - {series: 'oarlock_logprob_gap{job_id="good"}', values: '0.02x20'}
    alert_rule_test:
      - {alertname: OarlockLogprobDrift, eval_time: 10m}
      - alertname: OarlockLogprobDrift
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: warning}
            exp_annotations: {summary: "In job bad, the sampler has drifted from the learner."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_logprob_gap_with_lag{job_id="bad"}', values: '0.05x5 0.5x15'}
      - {series: 'oarlock_logprob_gap_with_lag{job_id="good"}', values: '0.2x20'}
    alert_rule_test:
      - {alertname: OarlockLogprobDrift, eval_time: 10m}
      - alertname: OarlockLogprobDrift
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: warning}
            exp_annotations: {summary: "In job bad, the sampler has drifted from the learner."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_reward_samples_total{outcome="scored"}', values: '0+100x40'}
      - {series: 'oarlock_reward_samples_total{outcome="no_verdict"}', values: '0+1x19 50+30x20'}
    alert_rule_test:
      - {alertname: OarlockRewardFailures, eval_time: 19m}
      - alertname: OarlockRewardFailures
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 5% of the samples get no verdict from their reward."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_tied_groups{job_id="bad"}', values: '1x40'}
      - {series: 'oarlock_tied_groups{job_id="good"}', values: '1x19 0.75 1x20'}
    alert_rule_test:
      - {alertname: OarlockAllGroupsTied, eval_time: 20m}
      - alertname: OarlockAllGroupsTied
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: warning}
            exp_annotations: {summary: "Job bad learns nothing: all of its groups are tied."}

  - interval: 1m
    input_series:
      - {series: 'oarlock_disk_free_bytes{job_id="bad"}', values: '100-5x20'}
      - {series: 'oarlock_disk_free_bytes{job_id="good"}', values: '100x20'}
      - {series: 'oarlock_disk_needed_bytes{job_id="bad"}', values: '20x20'}
      - {series: 'oarlock_disk_needed_bytes{job_id="good"}', values: '20x20'}
    alert_rule_test:
      - {alertname: OarlockLowDisk, eval_time: 10m}
      - alertname: OarlockLowDisk
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_id: bad, severity: warning}
            exp_annotations: {summary: "Job bad will soon pause for lack of disk."}
