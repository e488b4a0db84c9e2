"""The links between nodes: certificates, gRPC streams and their limits."""
