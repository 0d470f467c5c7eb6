"""Models learned from a log. They draw from torch's global CPU generator, and so are the same on any device."""
