# docs/operating.md has each alert's remedy.
groups:
  - name: oarlock
    rules:
      - alert: OarlockOrchestratorDown
        expr: up{job="oarlock", role="orchestrator"} == 0 or absent(up{job="oarlock", role="orchestrator"})
        for: 3m
        labels: {severity: critical}
        annotations: {summary: The orchestrator does not answer.}

      - alert: OarlockJobStalled
        # Until a step has been timed, it has four hours to load, replay, sample and train.
        expr: >-
          oarlock_seconds_since_commit > 1800
          unless oarlock_seconds_since_commit < 5 * oarlock_step_seconds
          unless (oarlock_seconds_since_commit < 4 * 3600 and oarlock_step_seconds == 0)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Job {{ $labels.job_id }} has stopped taking steps."}

      - alert: OarlockThroughputFalling
        # By the last step, since a window may hold none. The first after a start has waited for the engines.
        expr: >-
          oarlock_tokens_per_second < 0.5 * avg_over_time((oarlock_tokens_per_second > 0)[3h:1m] offset 30m)
          and oarlock_tokens_total > 1.01 * oarlock_tokens_per_second * oarlock_step_seconds
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} trains under half as many tokens as it did."}

      - alert: OarlockNoReplicas
        expr: oarlock_replicas == 0 and oarlock_replicas_wanted > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Job {{ $labels.job_id }} has no rollout replica."}

      - alert: OarlockLogprobDrift
        expr: oarlock_logprob_gap > 0.1 or oarlock_logprob_gap_with_lag > 0.3
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "In job {{ $labels.job_id }}, the sampler has drifted from the learner."}

      - alert: OarlockRewardFailures
        expr: >-
          sum(rate(oarlock_reward_samples_total{outcome!="scored"}[10m]))
          / sum(rate(oarlock_reward_samples_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Over 5% of the samples get no verdict from their reward.}

      - alert: OarlockAllGroupsTied
        expr: oarlock_tied_groups == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} learns nothing: all of its groups are tied."}

      - alert: OarlockLowDisk
        expr: oarlock_disk_free_bytes < 2 * oarlock_disk_needed_bytes
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Job {{ $labels.job_id }} will soon pause for lack of disk."}
