"""The reward service, which runs reward functions, reward models and environments in workers with deadlines."""
