"""The latency of a trained model on a batch of about the size of one ranking request."""

import statistics
import time

import numpy as np
import torch

from unirank.data.batches import Buffer
from unirank.data.blocks import BlockReader, Manifest
from unirank.training.ranker import Ranker

LATENCY_BATCH_SIZE = 128
_WARM_UP_CALLS, _TIMED_CALLS = 3, 20


@torch.no_grad()
def measure_scoring_latency(ranker: Ranker, manifest: Manifest, read_blocks: BlockReader) -> float | None:
    """Return the median seconds of a forward pass of `ranker` on `LATENCY_BATCH_SIZE` validation rows.

    The rows come from one block of `manifest`, through `read_blocks`. Returns None if there are no validation rows.
    """
    index = int(np.argmax([counts.samples["valid"] for counts in manifest.blocks]))
    [block] = read_blocks([index])
    if not len(positions := block.get_positions("valid")):
        return None
    buffer = Buffer([block], ranker.schema, ranker.device)
    batch = buffer.gather_batch(buffer.to_tensor(np.resize(positions, LATENCY_BATCH_SIZE)), ranker.history_length)
    ranker.eval()
    durations = []
    for _ in range(_WARM_UP_CALLS + _TIMED_CALLS):
        start_time = time.perf_counter()
        ranker(batch).cpu()  # synchronizes with the device
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[_WARM_UP_CALLS:])
