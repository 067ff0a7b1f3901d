"""N-best lists, lattices, their file formats and word times."""
