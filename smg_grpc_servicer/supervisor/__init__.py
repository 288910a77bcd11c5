"""The first process: starts the others, decides health, and drains."""
