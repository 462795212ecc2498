"""`coda_inductor.compile`: a model's repeated layers as one graph, and its head and loss as another."""
