"""Drivers that decode data sets, compute error rates and write results."""
