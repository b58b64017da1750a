"""Where features come from: one file for each kind of FeatureSource."""
