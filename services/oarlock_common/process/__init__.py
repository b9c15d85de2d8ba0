"""Child processes, their environment and their devices."""
