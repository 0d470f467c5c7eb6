"""The algorithms that run on DI-engine's own policy classes, with what adapts those classes and mends their faults.

DI-engine keeps a policy's networks and optimisers in private attributes, so these files read them.
"""
