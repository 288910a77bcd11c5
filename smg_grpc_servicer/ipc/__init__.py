"""The messages that our processes exchange, and the socket that carries them."""
