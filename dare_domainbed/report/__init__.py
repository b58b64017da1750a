"""From job folders to leaderboards. The selection rules are handed in, never restated."""
