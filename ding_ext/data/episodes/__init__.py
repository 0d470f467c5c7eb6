"""From the pieces that readers yield to a log of columns and episodes."""
