"""The schema of a job file."""
