"""The retention of checkpoints and weights."""

import dataclasses

import pytest

from tests.studies.support import build_trial
from unirank.errors import UniRankError
from unirank.storage import Location
from unirank.studies.store.artifacts import ArtifactStore


def test_delete_unused_files_keeps_only_resumable_checkpoints_and_referenced_weights(tmp_path):
    storage = Location.from_path(tmp_path)
    store = ArtifactStore(storage, "study", "1")
    replaced_store, unrelated_store = ArtifactStore(storage, "study", "0"), ArtifactStore(storage, "unrelated", "2")
    for other_store in (replaced_store, unrelated_store):
        other_store.get_checkpoint_config(0).file.write_bytes(b"")
    replaced_store.delete_checkpoints()
    store.initialize()
    states = ["finished", "interrupted", *["stopped", "failed"] * 49]
    trials = [
        dataclasses.replace(build_trial(number, [0.7], state), ended_at=number) for number, state in enumerate(states)
    ]
    trials[0] = dataclasses.replace(trials[0], weights=store.get_weights_path(0))
    for number in range(100):
        store.get_checkpoint_config(number).file.write_bytes(b"")
        store.get_weights_path(number).write_bytes(b"")
    store.delete_unused_files(trials, max_failed_checkpoints=2, closing=True)
    assert sorted(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.pt")) == [
        *[f"checkpoints/study/1/trial-{number}/checkpoint.pt" for number in (1, 97, 99)],
        "checkpoints/unrelated/2/trial-0/checkpoint.pt",
        "weights/study-1/trial-0.pt",
    ]


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_artifact_store_rejects_invalid_checkpoint_interval(tmp_path, monkeypatch, value):
    monkeypatch.setenv("UNIRANK_CHECKPOINT_SECONDS", value)
    with pytest.raises(UniRankError, match="must be a number of seconds"):
        ArtifactStore(Location.from_path(tmp_path), "name", "id")
