"""What the daemon shows to the network: gRPC, metrics and probes."""
