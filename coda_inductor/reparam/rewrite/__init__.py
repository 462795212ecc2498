"""Which matches become regions, and the edit of the graph."""
