"""Runs one job: its set-up, the step loop, checkpoints, and recovery from a learner's failure."""
