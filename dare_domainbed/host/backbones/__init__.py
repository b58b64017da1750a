"""DomainBed's networks: their starting weights, and those in a checkpoint."""
