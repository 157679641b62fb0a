"""The `demo` dataset: simulated logs in KuaiRand's raw format, whose best possible AUC is known.

A label's logit is the sum of a bias, a user effect, a video effect and a history effect. The history effect depends on
the fraction of the user's last 32 videos that have the target's tag. Users' favourite tags change over time, so only
the history reveals that fraction.

The output depends on the order of the random draws. If it changes, increment `DEMO_VERSION` in the catalog.
"""

import datetime
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.csv

from unirank.data.blocks import FloatArray, IntArray
from unirank.datasets.sources.kuairand import LABELS, SIMULATION_FILE, USER_COLUMNS, UTC_OFFSET_HOURS
from unirank.distributed import DistributedContext
from unirank.files import create_directory_atomically
from unirank.metrics.accumulator import MetricAccumulator

_FIRST_DAY = np.datetime64("2022-04-09", "ms")
_DAY_COUNT, _FIRST_VALID_DAY, _FIRST_TEST_DAY = 30, 24, 27
_DAY_MS = 86_400_000
_TAG_COUNT, _HISTORY_WINDOW, _EVENTS_PER_FAVOURITE, _EVENTS_PER_REQUEST = 6, 32, 40, 2
_CHUNK_ROWS = 1_000_000
_ACTIVITY_LEVELS = np.array(["low_active", "middle_active", "high_active", "full_active"])
_RANGE_CATEGORIES = np.array(["0", "(0,10]", "[10,100)", "500+"])
# One row per label: the bias, and the weights of the user, video and history effects.
_COEFFICIENTS = np.array(
    [
        [-0.2, 0.6, 0.7, 1.0],
        [-2.6, 0.8, 0.5, 0.8],
        [-3.8, 0.5, 0.7, 0.7],
        [-3.4, 0.7, 0.6, 0.6],
        [-3.8, 0.6, 0.8, 0.6],
        [-0.8, 0.5, 0.8, 1.0],
    ]
)

type _BoolArray = npt.NDArray[np.bool_]


@dataclass(frozen=True)
class _SimulationParameters:
    user_effects: FloatArray
    video_effects: FloatArray
    events_per_user: int


def simulate_logs(output_directory: Path, row_count: int, seed: int = 0, video_count: int | None = None) -> None:
    """Write a simulated event log, its user and video tables, and its best possible AUCs.

    Args:
        output_directory: A new directory, which is created atomically.
        row_count: The approximate number of events.
        seed: The seed of the random generator.
        video_count: The approximate number of videos, at least 60. By default it grows with `row_count`.
    """
    rng = np.random.default_rng(seed)
    events_per_user = min(max(row_count // 1000, 40), 2000) // _EVENTS_PER_REQUEST * _EVENTS_PER_REQUEST
    user_count = math.ceil(row_count / events_per_user)
    video_count = _TAG_COUNT * max(video_count // _TAG_COUNT if video_count else row_count // 4000, 10)
    activity_levels = rng.integers(len(_ACTIVITY_LEVELS), size=user_count)
    user_effects = (activity_levels - 1.5) * 0.7 + rng.normal(0, 0.6, user_count)
    parameters = _SimulationParameters(user_effects, rng.normal(0, 1, video_count), events_per_user)
    with create_directory_atomically(output_directory) as temp_directory:
        pyarrow.csv.write_csv(_build_user_table(activity_levels, rng), temp_directory / "user_features_27k.csv")
        pyarrow.csv.write_csv(_build_video_table(video_count, rng), temp_directory / "video_features_basic_27k.csv")
        best_aucs: dict[str, Any] = {}
        with (temp_directory / "log_standard_4_09_to_5_08_27k.csv").open("wb") as file:
            for index, user_ids in enumerate(np.array_split(np.arange(user_count), math.ceil(row_count / _CHUNK_ROWS))):
                table, chunk_aucs = _simulate_events(parameters, user_ids, rng, compute_aucs=index == 0)
                pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=index == 0))
                best_aucs |= chunk_aucs
        (temp_directory / SIMULATION_FILE).write_text(json.dumps(best_aucs, indent=1))


def _simulate_events(
    parameters: _SimulationParameters, user_ids: IntArray, rng: np.random.Generator, *, compute_aucs: bool
) -> tuple[pa.Table, dict[str, Any]]:
    """Return the events of `user_ids` and, if `compute_aucs` is set, the AUCs of their true logits."""
    user_count, events_per_user = shape = (len(user_ids), parameters.events_per_user)
    positions = np.arange(events_per_user)
    favourites = rng.integers(_TAG_COUNT, size=(user_count, events_per_user // _EVENTS_PER_FAVOURITE + 2))
    phases = rng.integers(_EVENTS_PER_FAVOURITE, size=(user_count, 1))
    current_favourites = np.take_along_axis(favourites, (positions + phases) // _EVENTS_PER_FAVOURITE, axis=1)
    tags = np.where(rng.random(shape) < 0.6, current_favourites, rng.integers(_TAG_COUNT, size=shape))
    videos_per_tag = len(parameters.video_effects) // _TAG_COUNT
    video_ids = tags + _TAG_COUNT * (videos_per_tag * rng.random(shape) ** 2).astype(np.int64)

    # The events of one request share a timestamp, and none of them is in another's history.
    tag_counts = np.pad((tags[..., None] == np.arange(_TAG_COUNT)).cumsum(1), ((0, 0), (1, 0), (0, 0)))
    window_ends = positions - positions % _EVENTS_PER_REQUEST
    window_starts = np.maximum(window_ends - _HISTORY_WINDOW, 0)
    match_counts = np.take_along_axis(
        tag_counts[:, window_ends] - tag_counts[:, window_starts], tags[..., None], axis=2
    )
    history_effects = 4 * (match_counts[..., 0] / np.maximum(window_ends - window_starts, 1) - 0.33)

    effects = np.broadcast_arrays(
        1.0, parameters.user_effects[user_ids, None], parameters.video_effects[video_ids], history_effects
    )
    covariates = np.stack(effects, axis=-1).reshape(-1, 4)
    logits = covariates @ _COEFFICIENTS.T
    labels = rng.logistic(size=logits.shape) < logits
    request_times = rng.integers(_DAY_COUNT * _DAY_MS, size=(user_count, events_per_user // _EVENTS_PER_REQUEST))
    elapsed_ms = np.sort(request_times, axis=1).repeat(_EVENTS_PER_REQUEST, axis=1).ravel()

    best_aucs = {}
    if compute_aucs:
        splits = np.digitize(elapsed_ms // _DAY_MS, [_FIRST_VALID_DAY, _FIRST_TEST_DAY])
        logits_without_history = covariates[:, :3] @ _COEFFICIENTS.T[:3]
        for name, scores in (("best_auc", logits), ("best_auc_without_history", logits_without_history)):
            best_aucs[name] = {
                "valid": _compute_label_aucs(scores, labels, splits == 1),
                "test": _compute_label_aucs(scores, labels, splits == 2),
            }
    return _build_log_table(user_ids.repeat(events_per_user), video_ids.ravel(), elapsed_ms, labels, rng), best_aucs


def _compute_label_aucs(logits: FloatArray, labels: _BoolArray, row_mask: _BoolArray) -> dict[str, float | None]:
    dummy_ids = np.zeros(row_mask.sum(), dtype=np.int64)  # the overall AUC depends on neither users nor groups
    aucs = {}
    for index, label in enumerate(LABELS):
        accumulator = MetricAccumulator()
        accumulator.add_rows(logits[row_mask, index], labels[row_mask, index], dummy_ids, dummy_ids)
        aucs[label] = accumulator.compute_metrics(DistributedContext()).auc
    return aucs


def _build_log_table(
    user_ids: IntArray, video_ids: IntArray, elapsed_ms: IntArray, labels: _BoolArray, rng: np.random.Generator
) -> pa.Table:
    first_day = _FIRST_DAY.astype(datetime.datetime)
    dates = np.array([int(f"{first_day + datetime.timedelta(day):%Y%m%d}") for day in range(_DAY_COUNT)])
    label_columns = dict(zip(LABELS, labels.T.astype(np.int8), strict=True))
    unused_columns = ("profile_stay_time", "comment_stay_time", "is_profile_enter", "is_rand")
    row_count = len(user_ids)
    zeros = np.zeros(row_count, dtype=np.int8)
    return pa.table(
        {
            "user_id": user_ids,
            "video_id": video_ids,
            "date": dates[elapsed_ms // _DAY_MS],
            "hourmin": elapsed_ms % _DAY_MS // 3_600_000 * 100,
            "time_ms": _FIRST_DAY.astype(np.int64) - UTC_OFFSET_HOURS * 3_600_000 + elapsed_ms,
            **{label: label_columns[label] for label in LABELS[:-1]},
            "is_hate": zeros,
            "long_view": label_columns["long_view"],
            "play_time_ms": rng.integers(60_000, size=row_count),
            "duration_ms": rng.integers(5_000, 200_000, size=row_count),
            **dict.fromkeys(unused_columns, zeros),
            "tab": rng.choice([0, 1, 4], size=row_count, p=[0.2, 0.7, 0.1]),
        }
    )


def _build_user_table(activity_levels: IntArray, rng: np.random.Generator) -> pa.Table:
    user_count = len(activity_levels)
    columns = {
        name: rng.choice(_RANGE_CATEGORIES, user_count) if kind == "text" else rng.integers(2, size=user_count)
        for name, kind in USER_COLUMNS.items()
    }
    return pa.table(
        {"user_id": np.arange(user_count), **columns, "user_active_degree": _ACTIVITY_LEVELS[activity_levels]}
    )


def _build_video_table(video_count: int, rng: np.random.Generator) -> pa.Table:
    return pa.table(
        {
            "video_id": np.arange(video_count),
            "video_type": rng.choice(["NORMAL", "AD"], video_count, p=[0.9, 0.1]),
            "video_duration": rng.integers(1_000, 120_000, video_count).astype(float),
            "music_type": rng.choice([4.0, 9.0], video_count),
            "tag": [
                f"{video_id % _TAG_COUNT},{video_id % 7 + 10}" if video_id % 5 == 0 else f"{video_id % _TAG_COUNT}"
                for video_id in range(video_count)
            ],
        }
    )
