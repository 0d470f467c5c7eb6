"""Logs that are read as they are needed. Nothing here imports torch, so that workers start at once."""
