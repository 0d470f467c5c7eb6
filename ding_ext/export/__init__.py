"""The greedy policy with its processor, as a file that needs neither DI-engine nor us."""
