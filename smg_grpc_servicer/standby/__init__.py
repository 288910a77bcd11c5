"""Processes that import ahead of need: spares, and the engine that waits to take over."""
