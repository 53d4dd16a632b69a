"""Hyperparameter search for jet taggers. The Python interface is `ectsearch.api`."""

__version__ = "0.1.0"
