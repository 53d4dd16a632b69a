"""Convert the columns of a file to valid jets in the schema's names and units."""
