"""Finished jobs' predictions, and the metrics of those."""
