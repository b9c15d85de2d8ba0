"""The work behind the commands that need no running job."""
