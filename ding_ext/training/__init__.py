"""One update of a policy: its state, gradient exchange and speed. Nothing here knows any one algorithm."""
