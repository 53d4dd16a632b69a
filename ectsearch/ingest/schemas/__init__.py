"""Determine the schema of a data set from its input files and its training split."""
