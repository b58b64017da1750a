"""`fit-heads`: from a request for heads to their records."""
