"""Jobs, records, and the other files that a sweep keeps, each with its version."""
