"""Stubs of smg.servicer.v1.Status, made by `make stubs`."""
