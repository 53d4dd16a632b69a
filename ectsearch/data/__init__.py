"""Prepared data sets: the jet schema, loading, training weights and input checks."""
