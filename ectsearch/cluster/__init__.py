"""Job submission, dry runs, and configuration files for batch systems and clouds."""
