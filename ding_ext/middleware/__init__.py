"""The middleware: each reads ctx, calls the layers below, and writes ctx."""
