"""Errors, file I/O, model storage, parallel jobs, memory budgets and kernels."""
