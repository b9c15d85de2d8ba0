"""Sends the weights to rollout replicas."""
