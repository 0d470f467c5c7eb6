"""Run by each process that a test starts. Collecting garbage often takes a fifth of DI-engine's import."""

import gc

gc.set_threshold(200_000)
