"""Sweeps: from a spec to runs on a cluster, and `launch`, `status`, `cancel` and `doctor`."""
