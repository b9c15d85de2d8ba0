"""What every service is built on: gRPC, credentials, leases and /metrics."""
