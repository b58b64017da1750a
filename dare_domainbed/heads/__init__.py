"""Linear heads on frozen features: arrays in, arrays out."""
