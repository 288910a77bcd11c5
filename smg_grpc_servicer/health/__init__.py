"""Evidence in, verdicts out. No I/O here, and the caller supplies the monotonic time."""
