"""Bounds on what one request may cost the engine, which a worker applies before it sends it."""
