"""Worker processes that run rewards and environments under time and memory limits."""
