"""Scoring, metrics with their statistical errors, and latency measurement."""
