"""The network, its run folder, and the packages that train, sample and inspect it."""
