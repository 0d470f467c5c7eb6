"""Completes the user's settings into a whole config and a policy, for the command and for `make_policy`."""
