"""What stands behind a leaderboard's numbers: curves, hparams, costs and the protocol."""
