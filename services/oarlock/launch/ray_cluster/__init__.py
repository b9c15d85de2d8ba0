"""A cluster on Ray. Ray places and restarts the services, which talk to each other as they do anywhere else."""
