"""The built-in networks, one module per model family."""
