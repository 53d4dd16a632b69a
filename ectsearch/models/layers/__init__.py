"""Neural network layers for packed batches. `ectsearch.models.packing` defines the shape symbols."""
