"""Looking into checkpoints and rewriting them, with no daemon."""
