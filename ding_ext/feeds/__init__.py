"""A feed gives one learner the batches of one module, from one kind of source."""
