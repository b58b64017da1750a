"""From labelled domains to labels for a new one. None of it needs DomainBed."""
