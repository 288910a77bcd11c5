"""Tells one set of weights from another: by their files' marks at once, and by contents later."""
