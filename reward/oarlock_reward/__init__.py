"""The reward service: scorers in worker processes, under deadlines."""
