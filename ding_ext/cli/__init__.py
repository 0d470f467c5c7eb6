"""The `ding-ext` command. It composes the public middleware, and imports DI-engine only when it must."""
