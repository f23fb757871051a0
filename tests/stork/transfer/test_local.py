"""URLs, local files, and `python -m stork.fetch`: none needs a real server."""

import json
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dagman.common.transfer_errors import Cancelled, PermanentError
from stork.transfer.deleting import remove
from stork.transfer.durable import make_durable
from stork.transfer.options import parse_checksum
from stork.urls import Url
from tests.stork.transfer.copying import Transfer, copy, copy_tree
from tests.stork.transfer.scripted import WebServer, reply
from tests.warm.python import STORK, warm_python


@pytest.mark.parametrize(
    ("text", "path", "shown"),
    [
        ("a::b %41?", "/work/a::b %41?", "/work/a::b %41?"),
        ("FILE://localhost/a/./b", "/a/b", "/a/b"),
        ("file:/a", "/a", "/a"),
        ("ftp://ana:p%2Fw@host/a%20b?c", "/a b?c", "ftp://ana@host/a%20b?c"),
        ("HTTPS://token@host:8443/a?sig=x#part", "/a", "https://host:8443/a?..."),
        ("ssh://ana@[::1]:22/~/a", "/~/a", "sftp://ana@[::1]:22/~/a"),
        ("s3://bucket/a%20b#c", "/a%20b#c", "s3://bucket/a%20b#c"),
        ("other://ana:pw@host/a?key=x", "/a?key=x", "other://host/a"),
    ],
)
def test_urls_are_parsed_once_and_shown_without_secrets(text, path, shown):
    url = Url.parse(text, "/work")
    assert (url.path, str(url), Url.parse(url.text)) == (path, shown, url)


@pytest.mark.parametrize("text", ["", "a\0", "http://", "ftp://ana:s3cr3t/x@host/a", "sftp://host:99999/a"])
def test_bad_urls_are_refused_without_being_repeated(text):
    with pytest.raises(PermanentError) as caught:
        Url.parse(text)
    assert "s3cr3t" not in str(caught.value)


def test_checksums_as_users_write_them():
    assert parse_checksum(f" SHA-256: {'AB' * 32}\n") == parse_checksum("ab" * 32) == ("sha256", "ab" * 32)
    for text in ("", "md5:" + "a" * 64, "a" * 33):
        with pytest.raises(PermanentError, match="not a checksum"):
            parse_checksum(text)


def test_mode_and_time_are_kept(bare_pool, tmp_path):
    (tmp_path / "a").write_text("x")
    (tmp_path / "a").chmod(0o700)
    os.utime(tmp_path / "a", (1e9, 1e9))
    make_durable([copy(bare_pool, tmp_path / "a", tmp_path / f"b{number}") for number in range(20)])
    status = (tmp_path / "b0").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o700, 1e9)


def test_a_pipe_is_neither_read_nor_replaced(bare_pool, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "a").write_text("x")
    for source, destination in (("pipe", "b"), ("a", "pipe")):
        with pytest.raises(PermanentError, match="device or a pipe"):
            copy(bare_pool, tmp_path / source, tmp_path / destination)


@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_folder_is_not_copied_into_its_own_copy(bare_pool, tmp_path, pattern):
    (tmp_path / "a").write_text("x")
    for _ in range(2):
        copy_tree(bare_pool, tmp_path / pattern, tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["a"]


def test_a_folder_is_not_deleted_through_its_child(bare_pool, tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(PermanentError, match="its own name"):
        remove(bare_pool, Url.parse(f"{tmp_path}/a/.."), recursive=True)
    assert os.listdir(tmp_path) == ["a"]


def test_an_attempt_can_be_cancelled_before_it_runs(bare_pool, tmp_path):
    (tmp_path / "a").write_text("x")
    attempt = Transfer(bare_pool, tmp_path / "a", tmp_path / "b").attempt()
    attempt.cancel()
    with pytest.raises(Cancelled):
        attempt.run()
    assert os.listdir(tmp_path) == ["a"]


def fetch(folder, pairs):
    command = [warm_python(STORK), "-m", "stork.fetch"]
    done = subprocess.run(command, input=json.dumps(pairs), cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_fetch_retries_briefly_and_tells_what_failed(serve, tmp_path):
    answers = [reply(404), reply(200, b"data"), reply(200, b"da", content_length=4)]
    url = serve(WebServer(lambda _: answers.pop())).url
    assert fetch(tmp_path, [[f"{url}/a", "in/"], [f"{url}/b", "in/"]]) == (
        1,
        f"{url}/b: no such file or folder\n",
    )
    assert {path.name: path.read_text() for path in (tmp_path / "in").iterdir()} == {"a": "data"}


def test_fetch_takes_a_star_in_a_files_name_literally(tmp_path):
    for name in ("a*", "ab"):
        (tmp_path / name).write_text(name)
    assert fetch(tmp_path, [["a*", "out/"]]) == (0, "")
    assert os.listdir(tmp_path / "out") == ["a*"]


def test_the_fetches_of_several_jobs_share_the_hosts_limit(serve, tmp_path):
    at_once, most = [], []

    def answer(request):
        at_once.append(request)
        time.sleep(0.4)
        most.append(len(at_once))
        at_once.pop()
        return reply(200, b"data")

    url = serve(WebServer(answer)).url
    (tmp_path / "dagman.toml").write_text("[stork]\nmax_per_host = 2\n")
    with ThreadPoolExecutor(5) as jobs:
        assert set(jobs.map(lambda n: fetch(tmp_path, [[f"{url}/{n}", "in/"]]), range(5))) == {(0, "")}
    assert (len(os.listdir(tmp_path / "in")), max(most) <= 2) == (5, True)


def test_fetch_keeps_the_queues_bandwidth(serve, tmp_path):
    (tmp_path / "dagman.toml").write_text('[stork]\nbandwidth = "200 KB"\n')
    server = serve(WebServer(lambda _: reply(200, b"x" * 250_000)))
    began = time.monotonic()
    assert fetch(tmp_path, [[f"{server.url}/a", "in/"]]) == (0, "")
    assert time.monotonic() - began > 1


def test_fetch_keeps_the_queues_timeout_and_attempts(serve, tmp_path):
    (tmp_path / "dagman.toml").write_text("[stork]\nstall_timeout = 0.3\nmax_retry = 1\n")
    is_over = threading.Event()
    server = serve(WebServer(lambda _: is_over.wait() and b""))
    said = fetch(tmp_path, [[f"{server.url}/a", "in/"]])[1]
    is_over.set()
    assert "no answer for 0.3 s" in said
    assert len(server.requests) <= 1  # none, if the time was up before it could ask


def test_fetch_refuses_bad_input(tmp_path):
    assert fetch(tmp_path, [["a"]]) == (
        1,
        "standard input must be JSON of the form [[source, destination], ...]\n",
    )


@pytest.mark.parametrize(
    "text",
    [
        *("sftp:/host/a", " http://ana:s3cr3t@host/a", '"ftp://ana:s3cr3t@host/a"', "https//host/a"),
        *("host:/data", "host:~/a", "host:", "ana@host:a"),
    ],
)
def test_what_is_nearly_a_url_is_not_taken_for_a_path(text):
    with pytest.raises(PermanentError, match="is no URL") as caught:
        Url.parse(text)
    assert "s3cr3t" not in str(caught.value)
    assert Url.parse(f"./{text}").is_local


@pytest.mark.parametrize("name", ["chr1:100-200.bam", "2026-01-01T10:00/a", "ana@lab/a", "a/host:/b"])
def test_a_colon_in_a_name_is_no_host(name):
    assert Url.parse(name, "/work").path == f"/work/{name}"
