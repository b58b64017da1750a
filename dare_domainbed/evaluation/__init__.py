"""The one way from a source of features and a head's draws to predictions."""
