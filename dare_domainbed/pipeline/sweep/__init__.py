"""From a spec to runs on a cluster."""
