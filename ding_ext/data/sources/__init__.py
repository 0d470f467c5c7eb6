"""Sources of training batches. This file imports nothing, so that a stream's workers start without torch."""
