"""The learner's gRPC service, and the processes of its ranks."""
