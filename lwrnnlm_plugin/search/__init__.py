"""First-pass searches, from acoustic outputs to hypotheses."""
