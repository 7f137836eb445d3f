"""--node-local: making one verdict of several nodes' shares."""
