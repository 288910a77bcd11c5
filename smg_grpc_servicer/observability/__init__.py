"""What a server tells of itself afterwards: its history, its request log and further series."""
