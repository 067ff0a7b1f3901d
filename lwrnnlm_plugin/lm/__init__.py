"""Language models: the protocol, loading, mixing, sampling and approximation."""
