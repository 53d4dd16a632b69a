"""Layouts: mappings from the columns of a file to the schema."""
