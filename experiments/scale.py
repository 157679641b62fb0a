"""Sweep a model's sizes and fit scaling laws. The same as `unirank scale`; try --help."""

from unirank.cli.app import main

if __name__ == "__main__":
    main("scale")
