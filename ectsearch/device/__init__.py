"""Device selection, precision, CUDA graphs, streams and compilation."""
