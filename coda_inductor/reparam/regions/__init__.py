"""What runs in place of a match, forward and backward."""
