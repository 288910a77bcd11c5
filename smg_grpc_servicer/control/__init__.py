"""An operator's calls on a running server: their names, their doors, and what they ask for."""
