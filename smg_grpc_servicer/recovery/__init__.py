"""Outliving the engine: restarting it in place, and continuing its requests."""
