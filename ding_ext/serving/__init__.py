"""`ding-ext serve`: decisions over HTTP, and the log of them that the next policy learns from."""
