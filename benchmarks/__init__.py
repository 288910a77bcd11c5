"""`make bench` and `make soak`. docs/performance.md explains the method."""
