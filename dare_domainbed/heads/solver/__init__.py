"""Minimising many heads' objectives at once, and proving how near the minimum each ends."""
