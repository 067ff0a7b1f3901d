"""Weighted automata as arrays, their algorithms and their file formats."""
