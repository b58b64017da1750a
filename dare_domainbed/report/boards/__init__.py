"""From jobs to ranked rows of cells, by DomainBed's own selection rules."""
