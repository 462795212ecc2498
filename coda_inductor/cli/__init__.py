"""The ``coda-inductor`` command. It is the only part of the package that imports transformers."""
