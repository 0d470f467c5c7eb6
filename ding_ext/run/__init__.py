"""A run's folder: its config, metrics and checkpoints."""
