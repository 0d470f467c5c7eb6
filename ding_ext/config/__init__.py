"""Configs: reading them, completing them from a log and a policy's name, and storing them."""
