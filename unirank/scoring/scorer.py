"""A trained model that scores rows in the raw format of its log."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import pyarrow as pa
import torch

from unirank.data.blocks import Block, Dataset, FloatArray, IntArray, read_block, verify_codebook
from unirank.data.checksums import CorruptDatasetError
from unirank.datasets import sql
from unirank.datasets.pipeline import rows
from unirank.datasets.pipeline.codebook import Codebook, FeatureEncoder
from unirank.datasets.pipeline.encoding import encode_samples
from unirank.datasets.pipeline.samples import assign_splits_and_labels, select_ordered_samples, set_columns
from unirank.datasets.pipeline.splits import UNUSED_SPLIT, SplitBounds
from unirank.datasets.pipeline.staging import assign_blocks
from unirank.datasets.readers.dataframes import convert_to_arrow
from unirank.datasets.readers.discovery import glob_files
from unirank.datasets.readers.reader import read_untyped_file
from unirank.datasets.readers.table_spec import ParseOptions
from unirank.display import format_size
from unirank.errors import UniRankError
from unirank.scoring.histories import (
    CandidateIndex,
    attribute_outcomes,
    build_scoring_block,
    drop_overlapping_splits,
    keep_first_per_item,
    merge_events,
)
from unirank.scoring.inputs import InputFormat
from unirank.storage import Location
from unirank.training.cost import Cost, measure_cost
from unirank.training.evaluation import score_block
from unirank.training.micro_batch import find_max_micro_batch_size
from unirank.training.ranker import Ranker

if TYPE_CHECKING:
    import pandas as pd

SCORE_PREFIX = "score_"
_BLOCK_CACHE_SIZE = 8
_MAX_BATCH_SIZE = 8192
_ROWS_PER_GROUP = 2_000_000
_MIN_MEMORY_PER_FILE_BYTE = 3  # narrow or compressed rows need far more
_INPUT_TIME_OFFSET = 2**40  # in a log without timestamps, this orders the input after every stored row
_ALL_TEST_BOUNDS = SplitBounds(-(2**62), -(2**62))


class Scorer:
    """Scores raw rows with a trained model. `unirank.load` returns one. Concurrent calls run one at a time.

    Args:
        ranker: The trained model.
        codebook_directory: The vocabularies and the log spec of its training data.
        open_dataset: Opens the blocks that hold the users' earlier events. It is called on first use.
        cost: The model's cost, which sets the batch size. It is measured if omitted.

    Attributes:
        score_columns: `score_TASK` for each task.
        expands_rows: Whether the model was trained on impression lists, which give one output row per shown item.
        resources: Closing it releases the scorer's database connections and temporary files.
    """

    def __init__(
        self,
        ranker: Ranker,
        codebook_directory: Path,
        open_dataset: Callable[[], Dataset] | None = None,
        cost: Cost | None = None,
    ) -> None:
        try:
            verify_codebook(codebook_directory)
        except CorruptDatasetError as error:  # `prepare` does not rebuild a model's copy of the codebook
            raise UniRankError(
                f"{str(error).splitlines()[0]}\nRestore the model, or train it again with --fresh."
            ) from error
        self.ranker, self._codebook = ranker, Codebook.read(codebook_directory)
        self.format = InputFormat(self._codebook.log)
        self.expands_rows = self._codebook.log.events.impressions is not None
        self.score_columns = self.get_score_columns(SCORE_PREFIX)
        self._get_dataset = open_dataset and functools.cache(open_dataset)
        self._get_stored_block = functools.lru_cache(_BLOCK_CACHE_SIZE)(self._read_stored_block)
        cost = cost or measure_cost(ranker.recipe, ranker.schema)
        self._batch_size = find_max_micro_batch_size(ranker, cost, _MAX_BATCH_SIZE)
        self._lock = threading.Lock()
        self.resources = ExitStack()
        # The SQL expressions in a codebook are untrusted, so they run without file access.
        self._sandbox_connection = self.resources.enter_context(sql.connect())
        connection = self.resources.enter_context(sql.connect(torch.get_num_threads(), allow_file_access=True))
        self._encoder = FeatureEncoder(connection, codebook_directory, self._codebook.rules, self._codebook.edges)

    def score(self, events: Any, history: Any = None, *, score_prefix: str = SCORE_PREFIX) -> pd.DataFrame:
        """Score each row of `events`.

        A row's history is its user's earlier events among the labelled rows of `events`, and in `history`.

        Args:
            events: A file, a pandas DataFrame or an Arrow table, in the format of the training log.
            history: Past events, in any of the same forms. The default is the blocks that the model was trained on.
            score_prefix: The name of a score column is this prefix followed by the task's name.

        Returns:
            The rows of `events` in order, with a probability per task as `score_TASK`.

        Raises:
            UniRankError: An input is unreadable, invalid or too large for memory, `events` already has a column with
                the name of a score column, or the blocks are missing or corrupt.
        """
        import pandas as pd

        score_columns = self.get_score_columns(score_prefix)
        raw_rows, scores = self.compute_scores(events, history, new_columns=score_columns)
        frame = events if isinstance(events, pd.DataFrame) and not self.expands_rows else raw_rows.to_pandas()
        return frame.assign(**dict(zip(score_columns, scores.T, strict=True)))

    def get_score_columns(self, score_prefix: str) -> list[str]:
        """Return the name of each task's score column under `score_prefix`."""
        return [f"{score_prefix}{task}" for task in self.ranker.schema.task_names]

    def compute_scores(
        self, events: Any, history: Any = None, *, new_columns: Sequence[str] = ()
    ) -> tuple[pa.Table, FloatArray]:
        """Like `score`, but return `events` as an Arrow table and the probabilities as an array of [rows, tasks].

        `new_columns` names the columns that the caller will add. If `events` has one, `UniRankError` is raised.
        """
        with self._lock:
            raw_rows, inputs = self._read_events(events, "`events`")
            if existing_columns := [name for name in new_columns if name in raw_rows.column_names]:
                raise UniRankError(
                    f"The events already have a column '{existing_columns[0]}', which the scores would replace."
                    f"\nSet another --score-prefix (`score_prefix` in Python), such as new_{SCORE_PREFIX}."
                )
            past_events = None if history is None else self._read_events(history, "`history`", is_history=True)[1]
            dataset = self._get_dataset() if self._get_dataset and past_events is None else None
            max_row_count = max(len(inputs), 0 if past_events is None else len(past_events))
            group_count = len(dataset.manifest.blocks) if dataset else 1 + max_row_count // _ROWS_PER_GROUP
            logits = np.empty((len(inputs), len(self.score_columns)))
            past_rows = {} if past_events is None else self._group_by_user(past_events, group_count)
            for group, input_rows in self._group_by_user(inputs, group_count).items():
                earlier_block = self._get_stored_block(group) if dataset else None
                if past_events is not None and group in past_rows:
                    earlier_block, _ = self._encode_events(past_events.take(past_rows[group]), 0)
                block, positions = self._build_block(inputs.take(input_rows), earlier_block)
                logits[positions] = score_block(self.ranker, block, "test", self._batch_size)
        return raw_rows, torch.from_numpy(logits).sigmoid().numpy()

    def _read_events(self, source: Any, argument_name: str, *, is_history: bool = False) -> tuple[pa.Table, pa.Table]:
        """Return the raw rows of `source`, and their parsed events with each row's index as `position`."""
        table_spec = self.format.table
        parts: list[tuple[pa.Table, ParseOptions, object]]  # raw rows, their parse options and their name in errors
        if isinstance(source, str | os.PathLike | Location):
            files = glob_files(Location.from_path("."), str(source))
            _check_fits_in_memory(files, source)
            parts = [(*read_untyped_file(table_spec, file), file) for file in files]
        else:
            parts = [(convert_to_arrow(source), table_spec.parse_options, argument_name)]
        parts = [
            (self.format.expand_rows(raw_table, name, is_history=is_history), options, name)
            for raw_table, options, name in parts
        ]
        event_tables = [
            self.format.parse_rows(self._sandbox_connection, *part, is_history=is_history) for part in parts
        ]
        events = pa.concat_tables(event_tables, promote_options="default")
        raw_tables = [raw_table for raw_table, _, _ in parts]
        try:
            raw_rows = pa.concat_tables(raw_tables, promote_options="default") if len(parts) > 1 else raw_tables[0]
        except pa.ArrowException as error:
            raise UniRankError(f"The files in {source} have different columns ({error}).") from error
        return raw_rows, set_columns(events, {"position": np.arange(len(events))})

    def _group_by_user(self, events: pa.Table, group_count: int) -> dict[int, IntArray]:
        """Return the row indices of each non-empty group. Users hash to groups as they do to blocks."""
        row_groups = assign_blocks(rows.hash_users(self._sandbox_connection, events["user"]), group_count)
        groups, row_counts = np.unique(row_groups, return_counts=True)
        row_indices = np.split(row_groups.argsort(kind="stable"), row_counts.cumsum())
        return dict(zip(groups.tolist(), row_indices, strict=False))

    def _build_block(self, inputs: pa.Table, earlier_block: Block | None) -> tuple[Block, IntArray]:
        """Return a block whose test rows are `inputs`, and the `position` of each test row."""
        log, schema, connection = self._codebook.log, self._codebook.schema, self._encoder.connection
        all_samples = set_columns(inputs, {"is_sample": pa.repeat(True, len(inputs))})
        candidate_block, positions = self._encode_events(all_samples, _INPUT_TIME_OFFSET, as_candidates=True)
        input_rows = inputs["position"].to_numpy().searchsorted(positions)
        raw_candidates = inputs.select(["item", "labels", "is_ranked"]).take(input_rows)
        index = CandidateIndex(candidate_block, raw_candidates["item"].combine_chunks())
        candidates = index.select_events(candidate_block, positions)
        history = index.select_events(*self._encode_events(inputs, _INPUT_TIME_OFFSET))
        if earlier_block is not None:
            earlier = index.select_events(earlier_block)
            if schema.sampled_negatives:
                earlier = earlier.take_rows(np.flatnonzero(earlier.get_column("labels")))
            if not log.time:
                earlier = drop_overlapping_splits(earlier, history, len(candidate_block.users))
            earlier = attribute_outcomes(connection, earlier, candidates, raw_candidates, log)
            history = merge_events(connection, earlier, history, schema, log.delayed_label_mask)
            if log.first_per_item:
                history = keep_first_per_item(history)
        include_ties = not self._codebook.rules.strict
        return build_scoring_block(candidate_block.users, history, candidates, include_ties=include_ties), positions

    def _encode_events(
        self, events: pa.Table, time_offset: int, *, as_candidates: bool = False
    ) -> tuple[Block, IntArray]:
        """Return the samples among `events` as a block, and the `position` of each.

        In a log without timestamps, a row's time is its position plus `time_offset`.
        """
        codebook, log = self._codebook, self._codebook.log
        if not log.time:
            events = set_columns(events, {"time": events["position"].to_numpy() + time_offset})
        samples = select_ordered_samples(self._encoder.connection, log, events, keep_repeats=as_candidates)
        # A history is encoded as it would have been in the blocks. A candidate is never a training row.
        bounds = codebook.bounds if log.time and not as_candidates else _ALL_TEST_BOUNDS
        samples = assign_splits_and_labels(samples, log, codebook.rules, bounds)
        samples = set_columns(samples, {"split": samples["split"].to_numpy().clip(max=UNUSED_SPLIT - 1)})
        block = encode_samples(samples, codebook, self._encoder, np.zeros(len(samples), np.int32))
        return block, samples["position"].to_numpy()

    def _read_stored_block(self, index: int) -> Block:
        assert self._get_dataset
        return read_block(self._get_dataset().directory, index, self._codebook.schema, all_columns=True)


def _check_fits_in_memory(files: Sequence[Location], source: object) -> None:
    required_bytes = _MIN_MEMORY_PER_FILE_BYTE * sum(file.get_file_info().size or 0 for file in files)
    if required_bytes > (total_bytes := psutil.virtual_memory().total):
        raise UniRankError(
            f"{source} needs at least {format_size(required_bytes)} of memory,"
            f" but this machine has {format_size(total_bytes)}.\nSplit it by user, and score each part."
        )
