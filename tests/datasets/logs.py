"""Small logs in KuaiRand's format, and prepared samples as comparable tuples."""

import csv
from typing import NamedTuple

import torch

from unirank.data.batches import Buffer
from unirank.data.blocks import get_column, read_block
from unirank.data.schema import SPLITS
from unirank.datasets.pipeline.build import build_blocks
from unirank.datasets.sources import kuairand
from unirank.datasets.spec import PreparationRules
from unirank.training.hardware import CPU

MAY_1 = 1_651_334_400_000  # midnight in Beijing, in milliseconds since 1970
HOUR, DAY = 3_600_000, 86_400_000
OUTCOME_TAB = 2
LOG_FILE_NAME = "log_standard_4_22_to_5_08_pure.csv"


class Row(NamedTuple):
    """One raw event, in a form that every log format can be written from."""

    user: int
    video: int
    time: int  # milliseconds since MAY_1
    labels: int = 0
    tab: int = 1  # in formats with delayed labels, OUTCOME_TAB marks an outcome row, and `labels` selects its type


class Sample(NamedTuple):
    """One prepared sample, with the codes that a model receives."""

    split: str
    time: int
    request: list
    target: list
    history: list
    labels: list
    counted: list  # whether each task has a loss weight above 0


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def write_kuairand_files(directory, rows, known_users=6):
    """Write `rows` as a log. The side tables hold the first `known_users` users, and videos 0 to 5."""
    directory.mkdir(parents=True)
    events = [
        [row.user, row.video, MAY_1 + row.time, *(row.labels >> bit & 1 for bit in range(6)), row.tab] for row in rows
    ]
    write_csv(directory / LOG_FILE_NAME, [["user_id", "video_id", "time_ms", *kuairand.LABELS, "tab"], *events])
    users = [[user, *[user % 3] * len(kuairand.USER_COLUMNS)] for user in range(known_users)]
    write_csv(directory / "user_features_pure.csv", [["user_id", *kuairand.USER_COLUMNS], *users])
    videos = [[video, "NORMAL", f"{video},9", video % 2 or "", 3000 * video] for video in range(6)]
    header = ["video_id", "video_type", "tag", "music_type", "video_duration"]
    write_csv(directory / "video_features_basic_pure.csv", [header, *videos])
    return directory


def prepare_kuairand(directory, rows, protocol="strict", **rules):
    rules = PreparationRules(protocol, **{"min_user_events": 0, "split_dates": ("2022-05-03", "2022-05-04")} | rules)
    return build_blocks(
        kuairand.build_log_spec(write_kuairand_files(directory / "raw", rows)), rules, directory / "blocks", "test"
    )


def get_action_tokens(dataset, sample):
    """Return the name of the action token of each event in the history of `sample`."""
    schema = dataset.manifest.schema
    masks = [schema.actions[event[-1] - 1] for event in sample.history]
    return [
        "|".join(name for bit, name in enumerate(schema.task_names) if mask >> bit & 1) or "exposure" for mask in masks
    ]


def get_field_code(dataset, sample, name):
    """Return the code of the field `name` in `sample`: a list for a list field, and empty for an absent one."""
    schema = dataset.manifest.schema
    names = [field.name for field in schema.request_fields + schema.item for _ in range(field.slots)]
    codes = [code for field, code in zip(names, sample.request + sample.target[:-1], strict=True) if field == name]
    return codes[0] if len(codes) == 1 else codes


def _convert_to_samples(block, schema, times, length=50):
    if not len(block.events):
        return []
    batch = Buffer([block], schema, CPU).gather_batch(torch.arange(len(block.events)), length)
    histories = [batch.events[slots[slots > 0]].tolist() for slots in batch.history]
    splits = [SPLITS[index] for index in get_column(block.events, "split")]
    columns = (splits, times, batch.request.tolist(), batch.target.tolist(), histories, batch.labels.int().tolist())
    return [Sample(*sample) for sample in zip(*columns, (batch.weights > 0).tolist(), strict=True)]


def read_samples(dataset, indices=None):
    """Return the samples of the blocks at `indices`, by default all, in stored order."""
    samples = []
    for index in indices or range(len(dataset.manifest.blocks)):
        events = read_block(dataset.directory, index, dataset.manifest.schema, all_columns=True).events
        samples += _convert_to_samples(next(dataset.read([index])), dataset.manifest.schema, events["time"].to_pylist())
    return samples
