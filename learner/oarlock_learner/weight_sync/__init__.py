"""Weight sync: sends the learner's weights to the rollout replicas."""
