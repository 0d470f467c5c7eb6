"""Columns, episodes, readers, views and row order. Nothing here imports DI-engine."""
