"""Construction of statically shaped batches in device memory."""
