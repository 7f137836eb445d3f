"""Running whatever parses or reads a whole checkpoint, in child processes."""
