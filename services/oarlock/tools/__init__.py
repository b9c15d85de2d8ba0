"""The implementations of the commands that need no running job."""
