"""Trial execution with Ray Tune, Ray Train and Ray Data."""
