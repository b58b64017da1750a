"""Running commands on Slurm or in a local pool, until their marker files exist."""
