"""Time `unirank prepare` on simulated KuaiRand logs: CPU time and memory of all its processes, and bytes written.

python benchmarks/preparation.py --rows 10000000 100000000

With --positives-only, the input is a custom log without labels. It is prepared in threads, and the CPU time and memory
of negative sampling are reported too.

python benchmarks/preparation.py --positives-only --rows 3000000 30000000
"""

import argparse
import contextlib
import json
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil

ROWS_PER_VIDEO = 10  # as in KuaiRand-27K
ROWS_PER_USER = 100  # in a positives-only log
ROWS_PER_ITEM = 100


def profile_command(command: list[str]) -> tuple[dict, dict]:
    """Run `command`, and return its JSON output and the time and peak memory of its process tree.

    Shared pages are counted once. If the command fails, this process exits with its stderr.
    """
    cpu_seconds_by_pid: dict[int, float] = {}
    peak_bytes, start_time = 0, time.perf_counter()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        root_process = psutil.Popen(command, stdout=stdout, stderr=stderr)
        while root_process.poll() is None:
            memory_bytes = 0
            with contextlib.suppress(psutil.Error):
                for process in [root_process, *root_process.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
                        memory_bytes += process.memory_full_info().pss
            peak_bytes = max(peak_bytes, memory_bytes)
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if root_process.returncode:
            sys.exit(stderr.read().decode())
        usage = {"seconds": seconds, "cpu_seconds": sum(cpu_seconds_by_pid.values()), "peak_gb": peak_bytes / 1e9}
        return json.load(stdout), usage


def measure_preparation(row_count: int, directory: Path, force_ray: bool) -> dict:
    """Prepare a log of `row_count` rows, simulated in `directory` unless it exists, and return the resources used."""
    raw_directory = directory / f"simulated-{row_count}"
    if not raw_directory.exists():
        from unirank.datasets.sources.simulator import simulate_logs

        simulate_logs(raw_directory, row_count, video_count=row_count // ROWS_PER_VIDEO)
    with tempfile.TemporaryDirectory(dir=directory) as home:
        arguments = ["prepare", "--dataset", "kuairand", "--raw", str(raw_directory), "--home", home, "--json"]
        arguments += ["--address", "local"] if force_ray else []
        output, usage = profile_command([sys.executable, "-m", "unirank", *arguments])
        written_bytes = sum(file.stat().st_size for file in Path(output["path"]).rglob("*.*"))
    return {"rows": output["raw_rows"], "ray_forced": force_ray, **usage, "written_mb": written_bytes / 1e6}


def write_positives_log(directory: Path, row_count: int) -> None:
    """Write log.yaml and log.parquet to `directory`: `row_count` unlabelled events of a year, with skewed items."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    directory.mkdir(parents=True, exist_ok=True)
    rng, schema = np.random.default_rng(0), pa.schema(dict.fromkeys(("user", "item", "time"), pa.int64()))
    with pq.ParquetWriter(directory / "log.parquet", schema) as writer:
        for start in range(0, row_count, 2**20):
            row_indices = np.arange(start, min(start + 2**20, row_count))
            users = rng.integers(row_count // ROWS_PER_USER, size=len(row_indices))
            items = (row_count // ROWS_PER_ITEM * rng.random(len(row_indices)) ** 2).astype(np.int64)
            writer.write_table(
                pa.table([users, items, 1_700_000_000 + row_indices * 365 * 86_400 // row_count], schema)
            )
    (directory / "log.yaml").write_text("events: log.parquet\nuser: user\nitem: item\ntime: time\n")


def prepare_positives_log(config_file: Path, home: Path) -> dict:
    """Prepare `config_file` in `home` with threads, and return its size and the resources of negative sampling."""
    import unirank
    from unirank.datasets.pipeline import build
    from unirank.datasets.pipeline.assembly import BuildContext
    from unirank.datasets.pipeline.negatives import write_negatives
    from unirank.datasets.pipeline.runner import TaskRunner
    from unirank.workspace import dataset_cache

    result: dict[str, float] = {}

    def profile_negatives(context: BuildContext, run_tasks: TaskRunner) -> None:
        is_finished, resident_sizes = threading.Event(), [0]

        def poll_memory() -> None:
            while not is_finished.wait(0.02):
                resident_sizes.append(psutil.Process().memory_info().rss)

        threading.Thread(target=poll_memory, daemon=True).start()
        start_time = time.process_time()
        write_negatives(context, run_tasks)
        is_finished.set()
        result.update(
            negatives_cpu_seconds=time.process_time() - start_time, negatives_peak_gb=max(resident_sizes) / 1e9
        )

    with (
        mock.patch.object(build, "write_negatives", profile_negatives),
        mock.patch.object(dataset_cache, "_MAX_IN_PROCESS_BYTES", sys.maxsize),
    ):
        directory = Path(unirank.prepare(config_file, home=home).path.text)
    facts = json.loads((directory / "manifest.json").read_text())["facts"]
    written_bytes = sum(file.stat().st_size for file in directory.rglob("*.*"))
    return {"negatives": facts["drawn_negatives"], **result, "written_mb": written_bytes / 1e6}


def measure_positives_preparation(row_count: int, directory: Path) -> dict:
    """Prepare a positives-only log of `row_count` rows, written to `directory` unless it exists, in a subprocess."""
    config_file = directory / f"positives-{row_count}" / "log.yaml"
    if not config_file.exists():
        write_positives_log(config_file.parent, row_count)
    with tempfile.TemporaryDirectory(dir=directory) as home:
        output, usage = profile_command([sys.executable, __file__, "--prepare", str(config_file), home])
    return {"rows": row_count, **usage, **output}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--ray", action="store_true", help="use Ray even for a log that threads prepare faster")
    mode.add_argument("--positives-only", action="store_true", help="prepare a log that needs sampled negatives")
    mode.add_argument("--prepare", type=Path, nargs=2, help=argparse.SUPPRESS)  # the subprocess of --positives-only
    parser.add_argument("--directory", type=Path, help="cache the simulated logs here between runs")
    options = parser.parse_args()
    if options.prepare:
        print(json.dumps(prepare_positives_log(*options.prepare)))
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        for row_count in options.rows:
            directory = options.directory or Path(temp_directory)
            if options.positives_only:
                result = measure_positives_preparation(row_count, directory)
            else:
                result = measure_preparation(row_count, directory, options.ray)
            print(json.dumps({key: round(value, 2) for key, value in result.items()}), flush=True)


if __name__ == "__main__":
    main()
