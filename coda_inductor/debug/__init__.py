"""Shows what the backend did: the log, the report, and the dump with its page."""
