"""Translate weaver data configs and Salt configs into layouts."""
