"""The only code that touches DomainBed: finding it, registering in it, and calling it."""
