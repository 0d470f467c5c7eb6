from ding_ext.data.sources.iterables import BatchIterable, yields_batches

Iterated, is_iterated = BatchIterable, yields_batches  # FORWARD
