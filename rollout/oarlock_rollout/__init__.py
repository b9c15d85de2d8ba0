"""The rollout service: one vLLM engine, which takes its weights from the learner."""
