"""The gRPC stubs, which `make proto` generates, and their conversion to ckptd's types."""
