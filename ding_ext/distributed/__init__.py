"""Processes, roles and ranks, and what passes between them."""
