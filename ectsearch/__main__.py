"""Entry point of `python -m ectsearch`."""

from ectsearch.cli import main

if __name__ == "__main__":
    main()
