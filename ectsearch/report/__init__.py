"""The HTML report and the text tables of the terminal."""
