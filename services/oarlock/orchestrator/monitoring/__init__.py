"""Reports a job's metrics and progress: to Prometheus, trackers, the terminal and the log."""
