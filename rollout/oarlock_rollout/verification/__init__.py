"""Checks that vLLM holds the weights that the learner sent."""
