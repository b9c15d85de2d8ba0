"""The orchestrator's side of the learner, the rollout replicas and the reward services."""
