"""Each domain's covariance, and the whiteners that DARE makes of it."""
