"""Remote rewards: HTTP and gRPC reward servers, and LLM judges."""
