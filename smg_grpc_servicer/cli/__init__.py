"""The `smg-servicer` command."""
