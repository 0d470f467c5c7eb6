"""Decisions for use: an action with its true propensity, a fallback for unfamiliar rows, and an error for a bad one."""
