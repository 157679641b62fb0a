from tests.datasets.formats import generate_rows, write_custom_log
from tests.datasets.logs import read_samples
from unirank.data.blocks import Dataset

PREPARE_SCRIPT = """
import json, sys, unirank
from unirank.datasets.pipeline import scratch
from unirank.datasets.readers import reader
from unirank.storage import Location
local, store = Location.from_path(sys.argv[1]), Location.from_path(sys.argv[2])
(local / "raw").copy_to(store / "raw")
reader.FILE_SPLIT_BYTES, scratch.SLICE_BATCH_ROWS = 9000, 16
local_blocks = unirank.prepare(local / "raw" / "log.yaml", home=local / "local-home").path
remote_blocks = unirank.prepare(store / "raw" / "log.yaml", home=local / "remote-home", storage=store).path
remote_blocks.copy_to(local / "fetched")
print(json.dumps([local_blocks.text, remote_blocks.text, [file.name for file in remote_blocks.list_children()]]))
"""


def test_prepare_in_object_store_matches_local_samples(harness):
    write_custom_log(harness.directory / "raw", generate_rows(300), events="ev*.csv")
    store = harness.start_s3_server()
    local_blocks, remote_blocks, file_names = harness.run_script(PREPARE_SCRIPT, harness.directory, store)
    assert remote_blocks == f"{store}/datasets/{local_blocks.rpartition('/')[2]}"
    assert not any(name.startswith("scratch") for name in file_names)
    assert read_samples(Dataset.open(harness.directory / "fetched")) == read_samples(Dataset.open(local_blocks))
