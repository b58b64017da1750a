"""Which jobs are one experiment, and so may share a row or a search."""
