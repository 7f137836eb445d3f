"""Which files are checkpoints, which belong to one series, and in what order they were saved."""
