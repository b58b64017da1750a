"""What the commands do: spec -> jobs -> sources -> heads -> records."""
