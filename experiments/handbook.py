"""Run the paper's ablations. The same as `unirank handbook`; try --help."""

from unirank.cli.app import main

if __name__ == "__main__":
    main("handbook")
