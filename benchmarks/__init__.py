"""`make bench` and `make soak`. README.md explains how to run them."""
