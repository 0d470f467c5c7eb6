"""`fit`: what `ding-ext train` does, as one call from a notebook or a script."""
