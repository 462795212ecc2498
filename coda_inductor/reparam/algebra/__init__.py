"""The identities that regions are made of."""
