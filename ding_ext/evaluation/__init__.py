"""How good a policy is, from held-out episodes or by playing."""
