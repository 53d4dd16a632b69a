"""Optimizers whose steps can be captured in a CUDA graph, and learning-rate schedules."""
