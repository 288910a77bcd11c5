"""Log lines: their formats, and a way out for them that cannot block a process."""
