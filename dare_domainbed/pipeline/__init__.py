"""Spec -> jobs -> backbone -> features -> heads."""
