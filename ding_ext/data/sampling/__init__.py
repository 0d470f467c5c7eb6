"""Batches from datasets, shards and iterators."""
