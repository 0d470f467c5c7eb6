"""Many runs on one log: which to make, making them, and choosing among them."""
