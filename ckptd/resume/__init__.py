"""The save that a job should resume from, as `latest` and `run` both choose it."""
