"""The only code that touches the private attributes of DI-engine's policies."""
