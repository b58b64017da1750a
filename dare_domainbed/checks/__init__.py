"""What can be found wrong before compute is spent. `catalog` lists every check."""
