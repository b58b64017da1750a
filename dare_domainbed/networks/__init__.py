"""Networks that turn images into features. None of them needs DomainBed."""
