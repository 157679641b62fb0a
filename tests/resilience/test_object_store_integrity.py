"""Corrupt blocks in an object store."""

from tests.datasets.formats import generate_rows, write_custom_log

REBUILD_SCRIPT = """
import json, sys, unirank
from unirank.data.blocks import Dataset
from unirank.storage import Location
local, store = Location.from_path(sys.argv[1]), Location.from_path(sys.argv[2])
def prepare_log():
    return unirank.prepare(local / "raw" / "log.yaml", home=local / "home", storage=store).path
directory = prepare_log()
block_file = directory / "events-00000.parquet"
original = block_file.read_bytes()
block_file.write_bytes(original[:-20] + bytes([original[-20] ^ 1]) + original[-19:])
(directory / "notes.txt").write_bytes(b"kept")
prepare_log()
is_rebuilt = block_file.read_bytes() == original
(directory / "checksums").delete()
next(Dataset.open(directory).read([0]))
print(json.dumps([is_rebuilt, (directory / "notes.txt").exists()]))
"""


def test_prepare_rebuilds_corrupt_blocks_without_deleting_directory(harness):
    write_custom_log(harness.directory / "raw", generate_rows(300))
    assert harness.run_script(REBUILD_SCRIPT, harness.directory, harness.start_s3_server()) == [True, True]
