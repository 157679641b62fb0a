"""Run all benchmarks in sequence. This needs an idle machine, and about half an hour on two cores."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="also prepare 100 million rows, and tune SSR")
    large = parser.parse_args().large
    with tempfile.TemporaryDirectory() as home:
        for script, *options in (
            ["training.py"],
            ["feeding.py"],
            ["preparation.py", "--rows", "10000000", *["100000000"] * large],
            ["waits.py"],
            ["search.py", "--home", home, "--models", "rankmixer", *["ssr"] * large],
        ):
            print(f"\n{script}", flush=True)
            subprocess.run([sys.executable, Path(__file__).with_name(script), *options], check=True)


if __name__ == "__main__":
    main()
