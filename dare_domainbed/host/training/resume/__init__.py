"""Saving a training job's whole state, and going on from it. See docs/reference/resume.md."""
