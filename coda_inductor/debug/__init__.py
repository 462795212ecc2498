"""Shows what the backend did: the log and the dump."""
