"""A request's life in a worker, from its first attempt to its last response."""
