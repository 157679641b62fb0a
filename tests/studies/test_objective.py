"""Parsing `--objective`."""

import dataclasses

import pytest

from unirank.data.blocks import BlockCounts
from unirank.errors import UniRankError
from unirank.studies.design.objective import Objective


def test_parse_excludes_rare_and_single_class_tasks(small_demo):
    block = BlockCounts(1, 1000, {"valid": 1000}, {"valid": [500, 100, 99, 0, 1000, 950]})
    manifest = dataclasses.replace(small_demo.manifest, blocks=[block])
    assert Objective.parse("auc", manifest) == Objective("auc", ("is_click", "is_like"))
    assert Objective.parse("is_follow.logloss", manifest) == Objective("logloss", ("is_follow",))
    assert Objective.parse("long_view", manifest) == Objective("auc", ("long_view",))
    for text, message in (("is_comment", "both classes"), ("clicks.auc", "Unknown task"), ("acu", "Unknown objective")):
        with pytest.raises(UniRankError, match=message):
            Objective.parse(text, manifest)


def test_parse_uses_per_task_row_counts_and_rejects_logloss_with_sampled_negatives(small_demo):
    block = BlockCounts(1, 1000, {"valid": 1000}, {"valid": [500, 150, 0, 0, 0, 0]}, {"valid": [1000, 200, 0, 0, 0, 0]})
    schema = dataclasses.replace(small_demo.manifest.schema, sampled_negatives=True)
    manifest = dataclasses.replace(small_demo.manifest, blocks=[block], schema=schema)
    assert Objective.parse("auc", manifest).tasks == ("is_click",)
    with pytest.raises(UniRankError, match="undefined with sampled negatives"):
        Objective.parse("logloss", manifest)
