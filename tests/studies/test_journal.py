"""The durability of the journal, and its recovery from a backup."""

import dataclasses

import pytest

from tests.studies.support import assign_to_plan, build_trial, plan_search
from unirank.errors import UniRankError
from unirank.storage import Location
from unirank.studies.design.space import SearchSpace
from unirank.studies.store import journal as journal_module
from unirank.studies.store.journal import Journal, restore_latest_journal


@pytest.fixture(scope="module")
def plan(small_demo):
    return plan_search(small_demo, SearchSpace.load("rankmixer"))


def test_journal_tolerates_partial_line_and_archives_on_fresh(tmp_path, plan):
    definition = plan.definition
    first = assign_to_plan(build_trial(0, [0.7] * 5, "finished"), plan, params={"tokens": 4, "rate": 1.0, "on": True})
    second = assign_to_plan(build_trial(1, [0.6], "stopped"), plan)
    journal = Journal(tmp_path, definition)
    journal.append(dataclasses.replace(first, state="running"))
    journal.append(first)
    with journal.path.open("ab") as file:
        file.write(b'{"number": 1, "att')
    Journal(tmp_path, definition).append(second)
    assert repr(Journal(tmp_path, definition).trials) == repr({0: first, 1: second})

    other_definition = dataclasses.replace(definition, seed=1)
    with pytest.raises(UniRankError, match=r"exists, and differs in: --seed\."):
        Journal(tmp_path, other_definition)
    old_content = journal.path.read_bytes()
    Journal(tmp_path, other_definition, fresh=True).append(second)
    assert list(Journal(tmp_path, other_definition).trials) == [1]
    assert [path.read_bytes() for path in tmp_path.glob("journal-before-*")] == [old_content]


def test_restore_latest_journal_takes_newest_and_archives_replaced_one(tmp_path, plan, monkeypatch):
    monkeypatch.setattr(journal_module, "_MAX_STALE_LINES", 3)
    head, laptop, backup_directory = tmp_path / "head", tmp_path / "laptop", Location.from_path(tmp_path / "backup")

    def write_journal(directory, timestamps, **options):
        journal = Journal(directory, plan.definition, **options)
        for timestamp in timestamps:
            journal.append(assign_to_plan(build_trial(timestamp % 2, [0.7]), plan, updated_at=timestamp))
        journal.flush()
        return journal

    def restore_timestamps(directory):
        restore_latest_journal(directory, backup_directory)
        return sorted(trial.updated_at for trial in Journal(directory, plan.definition).trials.values())

    head_journal = write_journal(head, range(20), backup_directory=backup_directory)
    assert len(head_journal.path.read_bytes().splitlines()) < 10
    assert restore_timestamps(laptop) == restore_timestamps(head) == [18, 19]
    write_journal(laptop, [20])
    assert restore_timestamps(laptop) == [19, 20]
    head_journal.path.write_text("corrupt\n")
    assert restore_timestamps(head) == [18, 19]
    write_journal(head, [3], backup_directory=backup_directory, fresh=True)
    assert restore_timestamps(laptop) == [3]
    assert [b'"changed":20' in file.read_bytes() for file in laptop.glob("journal-before-*")] == [True]
