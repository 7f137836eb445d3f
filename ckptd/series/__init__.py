"""A run's saves in order: where each one stands, and what came before it. All pure."""
