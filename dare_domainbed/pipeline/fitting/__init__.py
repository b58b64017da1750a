"""From a request for heads to their records."""
