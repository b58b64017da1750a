"""Images, features and splits, as users bring them."""
