"""Features or head: which is the bottleneck on an unseen domain? It needs no DomainBed."""
