"""The request manager: ids, probes and control calls, over an engine interface."""
