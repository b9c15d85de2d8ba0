"""The gRPC contracts between Oarlock's services."""
