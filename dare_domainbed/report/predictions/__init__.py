"""Finished jobs' predictions, for the leaderboard's metrics and for Python."""
