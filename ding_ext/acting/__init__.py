"""A policy as it acts: on rows that a user passes, in an environment, or in a learned model."""
