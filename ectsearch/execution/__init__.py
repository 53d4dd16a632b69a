"""Runs trials on workers: resource allocation, and the steps of one trial."""
