"""Weight sync: gets each version into host memory, and passes it on to other replicas."""
