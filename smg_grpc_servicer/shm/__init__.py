"""What a server keeps in /dev/shm: names, ownership and the sweep."""
