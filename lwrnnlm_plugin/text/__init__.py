"""Symbol tables, vocabularies, corpora and the readers of text files."""
