"""Speech data sets, acoustic models and their cached outputs."""
