"""`Client.load` and `Client.load_into`: streaming a version into tensors. It needs torch."""
