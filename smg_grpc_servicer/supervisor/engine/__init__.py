"""The supervisor's care of the engine: its runs, their restarts, and what they should hold."""
