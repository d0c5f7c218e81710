"""Generation: the decode loop, its filters and the check on the cache."""
