"""Saving a training job's whole state, and going on from it. docs/resume.md says how."""
