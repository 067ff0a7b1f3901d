"""Edit distance, error rates, confidence intervals and transcript formats."""
