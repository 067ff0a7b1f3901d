"""Back-off n-gram models: estimation, ARPA files, mixing and pruning."""
