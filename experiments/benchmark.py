"""Compare models under one tuning budget. The same as `unirank benchmark`; try --help."""

from unirank.cli.app import main

if __name__ == "__main__":
    main("benchmark")
