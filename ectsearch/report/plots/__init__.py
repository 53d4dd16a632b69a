"""The figures of the HTML report."""
