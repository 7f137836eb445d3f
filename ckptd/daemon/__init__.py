"""Wiring the stages together: from a hint about a path to a published verdict."""
