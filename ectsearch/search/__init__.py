"""Search spaces, samplers, pruners and the search controller, independent of Ray and MLflow."""
