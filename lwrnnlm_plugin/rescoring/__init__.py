"""Second-pass rescoring of N-best lists and lattices."""
