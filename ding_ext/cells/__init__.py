"""Reads the cells of a table, the same in a file and in `predict`: numbers, flags, lists and dates."""
