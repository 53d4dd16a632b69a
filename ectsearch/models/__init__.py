"""Jet taggers on packed batches: input features, layers and networks."""
