"""The ``coda`` backend of ``torch.compile``. It needs no import: PyTorch finds it through an entry point."""
