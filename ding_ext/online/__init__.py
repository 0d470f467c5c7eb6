"""Learning from an environment: playing it, storing its steps, and drawing batches from them."""
