"""The epilogue language: `language` writes a program, `program` holds it, `reference` reads it with PyTorch."""
