"""Score weights, and the scorers that searches and rescoring share."""
