"""`smg-servicer selftest`: tries a server on the operator's own model and hardware."""
