"""Dataset downloads, against loopback HTTP servers."""

import dataclasses
import functools
import hashlib
import http.server
import json
import tarfile
import threading

import pytest

from tests.datasets.formats import write_merrec
from tests.datasets.logs import LOG_FILE_NAME, Row, write_kuairand_files
from unirank.datasets.sources import kuairand
from unirank.datasets.sources.catalog import find_source
from unirank.datasets.sources.download import Archive
from unirank.display import ProgressCallback
from unirank.errors import UniRankError
from unirank.storage import Location


class RecordingCallback(ProgressCallback):
    def __init__(self):
        self.messages, self.progress_updates = [], []

    def on_message(self, text):
        self.messages.append(text)

    def on_progress(self, stage, done, total, *, in_bytes=False):
        self.progress_updates.append((done, total))


@pytest.fixture
def archive_server(tmp_path, monkeypatch):
    """Serve an archive on loopback. Yield its path, and a function that fetches it as KuaiRand-Pure."""
    data_directory = write_kuairand_files(tmp_path / "site" / "KuaiRand-Pure" / "data", [Row(1, 1, 0)])
    (data_directory / "video_features_statistic_pure.csv").write_text("leaked statistics")
    archive_path = tmp_path / "site" / "KuaiRand-Pure.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(data_directory.parent, "KuaiRand-Pure")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive_path.name}"
        archive = Archive(url, hashlib.md5(archive_path.read_bytes()).hexdigest(), 2_000_000)

        def fetch_release(callback, **overrides):
            monkeypatch.setitem(kuairand.RELEASES, "pure", dataclasses.replace(archive, **overrides))
            return find_source("kuairand-pure", None, Location.from_path(tmp_path / "store")).load_log_spec(
                callback, tmp_path
            )

        yield archive_path, fetch_release
        server.shutdown()


def test_archive_is_downloaded_once_with_progress(archive_server, tmp_path):
    archive_path, fetch_release = archive_server
    log = fetch_release(callback := RecordingCallback())
    assert (log.name, log.events.files[0].name) == ("kuairand-pure", LOG_FILE_NAME)
    assert sorted(file.local_path for file in log.files) == sorted(
        path for path in (tmp_path / "store").rglob("*.*") if path.suffix != ".lock"
    )
    assert "2 MB" in callback.messages[0]
    assert callback.progress_updates[-1] == (archive_path.stat().st_size,) * 2
    archive_path.unlink()
    assert fetch_release(ProgressCallback()) == log


@pytest.mark.parametrize(
    ("overrides", "message"), [({"md5": "0" * 32}, "failed its checksum"), ({"extracted_bytes": 10**18}, "free")]
)
def test_failed_archive_download_leaves_no_files(archive_server, tmp_path, overrides, message):
    _, fetch_release = archive_server
    with pytest.raises(UniRankError, match=message):
        fetch_release(ProgressCallback(), **overrides)
    assert [path for path in (tmp_path / "store").iterdir() if path.suffix != ".lock"] == []


def test_download_error_suggests_raw_and_demo(archive_server):
    archive_path, fetch_release = archive_server
    archive_path.unlink()
    with pytest.raises(UniRankError, match=r"(?s)Could not download.*--raw.*--dataset demo"):
        fetch_release(ProgressCallback())


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Serve two MerRec shards on loopback, listed one per page. Yield the contents by path, and the requested paths."""
    [shard] = write_merrec(tmp_path / "source", [Row(1, 1, 0)]).glob("*/*")
    content, requested_paths = shard.read_bytes(), []
    files = {f"/datasets/mercari-us/merrec/resolve/main/20231001/{index}.parquet": content for index in range(2)}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            page = int(self.path.endswith("?next"))
            entry = {"type": "file", "path": f"20231001/{page}.parquet", "size": len(content)}
            listing = json.dumps([entry | {"lfs": {"oid": hashlib.sha256(content).hexdigest()}}]).encode()
            self.send_response(200 if self.headers["Authorization"] == "Bearer test-token" else 401)
            if self.path == "/api/datasets/mercari-us/merrec/tree/main/20231001":
                self.send_header("Link", f'<http://{self.headers["Host"]}{self.path}?next>; rel="next"')
            self.end_headers()
            self.wfile.write(files.get(self.path, listing))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "test-token")
        yield files, requested_paths
        server.shutdown()


def test_interrupted_hub_download_resumes_and_requires_token(hub_server, tmp_path, monkeypatch):
    (files, requested_paths), source = hub_server, find_source("merrec", None, Location.from_path(tmp_path / "store"))
    first_path, second_path = files
    files[second_path] = b"corrupt"
    with pytest.raises(UniRankError, match="failed its checksum"):
        source.load_log_spec(ProgressCallback(), tmp_path)
    files[second_path] = files[first_path]
    assert [file.read_bytes() for file in source.load_log_spec(ProgressCallback(), tmp_path).files] == [
        files[first_path]
    ] * 2
    assert (requested_paths.count(first_path), requested_paths.count(second_path)) == (1, 2)

    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UniRankError, match="set HF_TOKEN"):
        find_source("merrec", None, Location.from_path(tmp_path / "other")).load_log_spec(ProgressCallback(), tmp_path)


@pytest.mark.parametrize(("name", "instructions"), [("qk-video", "tenrec_dataset.html"), ("taobao", "tianchi")])
def test_manual_download_error_names_url_and_directory(tmp_path, name, instructions):
    with pytest.raises(UniRankError, match=f"(?s){instructions}.*--raw.*{tmp_path / name}"):
        find_source(name, None, Location.from_path(tmp_path)).load_log_spec(ProgressCallback(), tmp_path)
