"""Fitting score weights on a dev set."""
