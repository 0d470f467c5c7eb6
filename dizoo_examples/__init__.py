"""Entry scripts, as a user would write them."""
