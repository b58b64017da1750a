"""What happens inside DomainBed's training script."""
