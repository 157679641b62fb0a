"""Several homes on one storage, and commands that pin their data."""

import os
import shlex
import shutil
import threading
import time

import pytest

import unirank
from tests.studies.ray_support import RecordingCallback
from unirank.cli.app import app
from unirank.processes import get_process_identity
from unirank.runtime.session import open_ray_session
from unirank.storage import Location
from unirank.studies.store import lease
from unirank.studies.store.journal import read_journal


def test_lease_admits_one_holder_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_MAX_POLL_SECONDS", 0.02)
    holders, holder_counts = [], []

    def hold_briefly():
        with lease.hold_lease(Location.from_path(tmp_path), RecordingCallback()):
            holders.append(None)
            time.sleep(0.02)
            holder_counts.append(len(holders))
            holders.pop()

    threads = [threading.Thread(target=hold_briefly) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (holder_counts, list(tmp_path.iterdir())) == ([1] * 6, [])


def test_lease_of_lost_machine_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_MAX_POLL_SECONDS", 0.02)
    (remote_lease := tmp_path / "remote").write_text("other-host 1 1")

    class ExpiringCallback(RecordingCallback):
        def on_message(self, text):
            super().on_message(text)
            os.utime(remote_lease, (0, time.time() - lease.LEASE_SECONDS - 1))

    with lease.hold_lease(Location.from_path(tmp_path), callback := ExpiringCallback()):
        assert not remote_lease.exists()
    assert callback.messages == ["Waiting for another command, on other-host, that is running the same study."]


def test_lease_of_killed_local_process_is_ignored(tmp_path):
    host, pid, _ = get_process_identity().rsplit(" ", 2)
    (tmp_path / "killed").write_text(f"{host} {pid} 1")  # an earlier process with this PID
    with lease.hold_lease(Location.from_path(tmp_path), callback := RecordingCallback()):
        assert callback.messages == []


@pytest.mark.ray
def test_fresh_from_second_home_keeps_both_studies(tmp_path, small_demo):
    homes = {name: {"home": tmp_path / name, "storage": tmp_path / "storage"} for name in ("first", "second", "third")}
    options = {"dataset": small_demo.directory, "name": "tiny", "trials": 1, "device": "cpu", "threads": 1}
    with open_ray_session(tmp_path / "log"):
        first = unirank.tune("lr", settings={"batch_size": 1024}, **options, **homes["first"])
        second = unirank.tune("lr", settings={"batch_size": 2048}, fresh=True, **options, **homes["second"])

    for name, result in (("first", first), ("second", second)):
        assert unirank.resume("tiny", **homes[name]).best == result.best
        assert [row["run_id"] for row in unirank.report("tiny", **homes[name]).rows] == [result.best.run_id]
        batch_size = unirank.load("tiny", **homes[name]).ranker.recipe.training.batch_size
        assert batch_size == result.best.settings["batch_size"]
    for function in (unirank.load, unirank.report, unirank.resume):
        with pytest.raises(unirank.UniRankError, match="Several homes have created a study named 'tiny'"):
            function("tiny", **homes["third"])
    first_header, _ = read_journal(tmp_path / "first" / "studies" / "tiny")
    assert unirank.resume(f"tiny@{first_header.id}", **homes["third"]).best.run_id == first.best.run_id


def test_train_arguments_pin_data_after_file_is_added(tmp_path, capsys):
    def write_log(day):
        rows = [f"u{index % 7},i{index % 11},2024-05-{day + index % 10:02},{index // 10 % 2}" for index in range(300)]
        (tmp_path / "logs" / f"{day}.csv").write_text("\n".join(["user,item,time,click", *rows]))

    (tmp_path / "logs").mkdir()
    (tmp_path / "log.yaml").write_text("{events: logs, user: user, item: item, time: time, labels: [click]}")
    write_log(1)
    plan = unirank.tune("lr", tmp_path / "log.yaml", home=tmp_path / "home", dry_run=True).plan
    arguments = shlex.split(f"tune --model lr --dry-run {shlex.join(plan.train_arguments)}")
    write_log(11)

    app(arguments, standalone_mode=False)
    assert plan.name in capsys.readouterr().err
    shutil.rmtree(tmp_path / "home" / "datasets")
    with pytest.raises(unirank.UniRankError, match=f"has changed: .* not {plan.definition.fingerprint}"):
        app(arguments, standalone_mode=False)
