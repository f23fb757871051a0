"""ls, move, sync and check, with their filters and lists; where it means the same, beside rclone."""

import hashlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from stork import InvalidInput
from stork.transfer.patterns import Filters
from tests.stork.queue.support import (
    MIB,
    PATIENCE,
    end_of,
    kill_scheduler,
    noise,
    partial_files,
    put,
    stork,
    tree,
)
from tests.stork.servers import PROTOCOLS, bed, storage  # noqa: F401
from tests.waiting import until

NAMES = [
    "a.txt",
    "b.dat",
    ".hidden.txt",
    "raw/c.txt",
    "raw/d1.fq",
    "raw/tmp/e.txt",
    "x/raw/f.fq",
    "x/[g].txt",
]
FILTERS = [
    ("include", "*.txt", ["a.txt", ".hidden.txt", "raw/c.txt", "raw/tmp/e.txt", "x/[g].txt"]),
    ("include", "/*.txt", ["a.txt", ".hidden.txt"]),
    ("include", "/raw/*", ["raw/c.txt", "raw/d1.fq"]),
    ("include", "/raw/**", ["raw/c.txt", "raw/d1.fq", "raw/tmp/e.txt"]),
    ("include", "*.{dat,fq}", ["b.dat", "raw/d1.fq", "x/raw/f.fq"]),
    ("include", "?[0-9].*", ["raw/d1.fq"]),
    ("include", r"\[g\].txt", ["x/[g].txt"]),
    ("exclude", "raw/", ["a.txt", "b.dat", ".hidden.txt", "x/[g].txt"]),
    ("exclude", "**/raw/**", [name for name in NAMES if name != "x/raw/f.fq"]),
    ("exclude", "tmp", NAMES),
]


@pytest.fixture(autouse=True)
def settings_name_the_queue(queue):
    put("dagman.toml", f'[stork]\nqueue = "{queue.folder}"\n')


@pytest.fixture
def rclone():
    if not bed():
        pytest.skip(
            "rclone comes with the storage servers: start them with `sudo tests/testbed/storage start`"
        )
    return lambda *words: subprocess.run(
        [bed()["STORAGE_RCLONE"], "--config", "/dev/null", *words], capture_output=True, text=True
    )


def fill(folder, names=NAMES):
    for name in names:
        put(f"{folder}/{name}", name)


@pytest.mark.parametrize(("kind", "pattern", "expected"), FILTERS)
def test_filters(queue, kind, pattern, expected):
    fill("in")
    assert sorted(file.path for file in queue.ls("in", **{kind: [pattern]})) == sorted(expected)


def test_rclone_reads_the_filters_alike(rclone):
    fill("in")
    for kind, pattern, expected in FILTERS:
        listed = rclone("lsf", "-R", "--files-only", f"--{kind}", pattern, "in").stdout.split()
        assert sorted(listed) == sorted(expected), pattern


def test_an_exclude_beats_an_include_and_a_bad_pattern_is_refused(queue):
    assert not Filters(["*.txt"], ["raw/**"]).takes("raw/c.txt")
    with pytest.raises(InvalidInput, match="is no pattern"):
        queue.copy("in/", "out/", include="*.{a,b")


@pytest.mark.parametrize("pattern", ["*.{{t.t}}", "[[:upper:]]*", r"run\d"])
def test_an_exclude_that_only_rclone_understands_is_refused(queue, pattern):
    with pytest.raises(InvalidInput, match="write ranges"):
        queue.sync("in/", "out/", exclude=pattern)


def test_a_filter_may_start_from_the_top_with_a_dot():
    assert [Filters(exclude=["./raw/"]).takes(path) for path in ("raw/a", "x/raw/a")] == [False, True]


def test_ls_sync_and_move_leave_what_rclone_leaves(rclone):
    fill("in")
    for folder in ("ours", "theirs"):
        fill(folder, ["extra", "gone/deep/extra", "kept.dat", "raw/extra"])
    assert sorted(stork("ls", "in").stdout.splitlines()) == sorted(rclone("ls", "in").stdout.splitlines())
    assert stork("sync", "in", "ours", "--exclude", "*.dat", "--yes", "--wait").returncode == 0
    rclone("sync", "in", "theirs", "--exclude", "*.dat")
    assert tree("ours") == tree("theirs")
    assert stork("move", "ours", "ours2", "--include", "*.txt", "--wait").returncode == 0
    rclone("move", "theirs", "theirs2", "--include", "*.txt")
    assert (tree("ours"), tree("ours2")) == (tree("theirs"), tree("theirs2"))


def test_ls_tells_of_what_it_cannot_list():
    put("in/a")
    os.symlink("nowhere", "in/b")
    listed = stork("ls", "in", "--json")
    assert [(file["path"], file["size"]) for file in json.loads(listed.stdout)["files"]] == [
        ("a", 7),
        ("b", None),
    ]
    assert (listed.returncode, "link to nothing" in listed.stderr) == (1, True)
    missing = stork("ls", "missing")
    assert (missing.returncode, "no such file" in missing.stderr) == (1, True)


@pytest.mark.parametrize("protocol", [one for one in PROTOCOLS if one != "http"])
def test_a_days_work_on_a_real_server(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    fill("in", ["a", "sub/b", "sub/c"])
    store.put("old/extra", b"x")
    assert queue.deletions("in", store.url()) == ["old/extra", *["old/"] * (protocol != "webdav")]
    assert end_of(queue, queue.sync("in", store.url())).files_deleted == 1
    assert store.names() == sorted(file.path for file in queue.ls(store.url())) == ["a", "sub/b", "sub/c"]
    assert end_of(queue, queue.sync("in", store.url())).files_skipped == 3
    assert end_of(queue, queue.check("in", store.url())).ok
    store.put("a", b"A")
    assert end_of(queue, queue.check("in", store.url())).files_failed == 1
    assert end_of(queue, queue.move(store.url("sub/"), "back/")).files_done == 2
    assert (store.names(), tree("back")) == (["a"], tree("in/sub"))


@pytest.mark.parametrize("protocol", ["webdav", "ftp", "sftp", "s3"])
def test_a_change_is_seen_where_times_are_coarse_or_those_of_the_upload(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    for content, seconds in ((b"one", 1e9 + 0.1), (b"two", 1e9 + 0.6)):
        os.utime(put("a", content), (seconds, seconds))
        assert end_of(queue, queue.copy("a", store.url("a"), update=True)).ok
        assert store.get("a") == content


@pytest.mark.parametrize("protocol", ["webdav", "ftp", "sftp"])
@pytest.mark.parametrize("attributes", [{}, {"sync_only": True}])
def test_a_move_onto_itself_by_another_road_deletes_nothing(storage, open_queue, protocol, attributes):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    store.put("a", b"precious")
    ends = [store.url("a"), store.folder / "a"]
    for source, destination in (ends, ends[::-1]):
        assert "is the source itself" in end_of(queue, queue.move(source, destination, **attributes)).error
    assert (store.names(), store.get("a")) == (["a"], b"precious")


def test_a_move_keeps_what_it_did_not_copy(queue):
    fill("in", ["a", "taken"])
    put("real/b")
    os.symlink("../real", "in/linked")
    put("out/taken", "theirs")
    status = end_of(queue, queue.move("in/", "out/", if_exists="skip"))
    assert (status.state, status.files_skipped, "through a link" in status.error) == ("failed", 1, True)
    assert (sorted(os.listdir("in")), tree("real").keys()) == (["linked", "taken"], {"b"})
    assert tree("out") == {"a": b"a", "taken": b"theirs"}


def test_a_move_that_is_killed_again_and_again_loses_nothing(queue):
    fill("in", [f"{number % 5}/{number}" for number in range(600)])
    before = tree("in")
    number = queue.move("in/", "out/", bwlimit="2K")
    for arrived in (1, 150, 300):
        until(lambda arrived=arrived: queue.status(number)[0].files_done >= arrived)
        kill_scheduler(queue.folder)
    status = end_of(queue, number)
    assert (status.state, status.files_done, tree("in"), tree("out")) == ("done", 600, {}, before)


def test_sync_shows_what_it_would_delete_and_asks():
    fill("in", ["a"])
    fill("out", ["old/extra"])
    for answer in ("", "n\n"):
        refused = stork("sync", "in", "out", "--wait", input=answer)
        assert (refused.returncode, tree("out").keys()) == (2, {"old/extra"})
        assert "delete old/extra\n" in refused.stderr
        assert "--yes" in refused.stderr
    assert "1 deleted" in stork("sync", "in", "out", "--wait", input="y\n").stdout
    assert os.listdir("out") == ["a"]


def test_sync_deletes_only_what_was_agreed_and_only_once_all_has_arrived(queue):
    fill("in", ["a", "b"])
    fill("out", ["extra", "b/in the way"])
    put("elsewhere/precious")
    os.symlink("../elsewhere", "out/link")
    agreed = queue.deletions("in", "out")
    put("out/new")
    number = queue.sync("in", "out", agreed)
    assert end_of(queue, number).state == "failed"
    assert os.path.exists("out/extra")
    shutil.rmtree("out/b")
    queue.retry(number)
    assert end_of(queue, number).files_deleted == 2
    assert (sorted(os.listdir("out")), os.listdir("elsewhere")) == (["a", "b", "new"], ["precious"])


@pytest.mark.parametrize("protocol", [one for one in PROTOCOLS if one not in ("http", "s3")])
def test_a_file_and_a_folder_of_one_name_fail_as_the_dry_run_says(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    fill("in", ["was-folder", "was-file/deep/a"])
    os.mkdir("in/empty")
    there = ["empty", "was-file", "was-folder/b"]
    for name in there:
        store.put(name, b"x")
    foreseen = [each.error for each in queue.plan("sync", ["in"], store.url()) if each.action == "fail"]
    number = queue.sync("in", store.url())
    assert end_of(queue, number).files_failed == len(foreseen) == 3
    for said in (foreseen, queue.failures(number)):
        for cause in ("empty is a file, not", "was-file is a file, not", "was-folder: is a folder, not"):
            assert any(cause in each for each in said), said
    assert store.names() == there


def test_a_sync_that_would_eat_its_source_or_has_none_deletes_nothing(queue):
    fill("out", ["a", "in/b"])
    with pytest.raises(InvalidInput, match="within its destination"):
        queue.sync("out/in", "out")
    assert end_of(queue, queue.sync("mistyped", "out")).state == "failed"
    with pytest.raises(InvalidInput, match="not a file"):
        queue.sync(put("file"), "out")
    assert tree("out").keys() == {"a", "in/b"}


def test_check_names_each_difference():
    fill("in", ["same", "changed", "missing", "short"])
    fill("out", ["same", "extra"])
    put("out/changed", "CHANGED")
    put("out/short", "s")
    checked = stork("check", "in", "out", "--json")
    assert checked.returncode == 1
    assert sorted(cause.rpartition("/")[2] for cause in json.loads(checked.stdout)["failures"]["1"]) == [
        "changed: differs from its source",
        "extra: is not in the source",
        "missing: is missing",
        "short: has 1 bytes, and its source 5",
    ]
    lenient = ["--one-way", "--size-only", "--exclude", "{missing,short}"]
    assert stork("check", "in", "out", *lenient).returncode == 0


def test_a_dry_run_tells_and_changes_nothing(queue):
    fill("in", ["new", "same"])
    os.makedirs("in/empty")
    fill("out", ["same", "extra"])
    before = sorted(Path().rglob("*"))
    changes = json.loads(stork("sync", "in", "out", "--dry-run", "--json").stdout)["changes"]
    assert [(one["action"], os.path.basename(one["destination"])) for one in changes] == [
        ("copy", "new"),
        ("skip", "same"),
        ("delete", "extra"),
    ]
    assert stork("move", "in", "other", "-n").stdout.endswith("Dry run: 2 to move (7 B to send)\n")
    assert stork("copy", "missing", "other", "-n").returncode == 1
    assert sorted(Path().rglob("*")) == before


def test_several_sources_and_a_missing_one(web):
    put("a")
    assert stork("copy", "a", web.offer("b"), "out", "--wait").returncode == 0
    assert tree("out").keys() == {"a", "b"}
    for command in ("copy", "move", "sync --yes"):
        failed = stork(*command.split(), "missing", "other")
        assert (failed.returncode, "no such file or folder" in failed.stderr) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_urls(queue, web, encoding):
    put("list", f"# fetch these\r\n{web.offer('x/a')}\r\n\r\n  {web.offer('y/b')} \r\n".encode(encoding))
    assert all(status.ok for status in queue.wait(queue.add("copy", [], "out", "list"), PATIENCE))
    assert tree("out").keys() == {"a", "b"}


def test_a_manifest_is_fetched_and_checked(web):
    digest = hashlib.md5(b"content").hexdigest()
    for name in ("pub/a%20b", "pub/sub/c", "pub/d", "pub/e%5Cf"):
        web.offer(name)
    put("sums", f"{digest}  ./a b\n{digest.upper()} *sub/c\nMD5 (d) = {digest}\n\\{digest}  e\\\\f\n")
    assert stork("copy", "--from-list", "sums", web.url("pub"), "out", "--wait").returncode == 0
    assert tree("out").keys() == {"a b", "sub/c", "d", "e\\f"}
    assert stork("check", "--from-list", "sums", "out").returncode == 0
    put("out/d", "CONTENT")
    checked = stork("check", "--from-list", "sums", "out")
    assert (checked.returncode, f"out/d: does not have md5:{digest}" in checked.stderr) == (1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n../b\n", r"list:2: .*would lead out"),
        (f"{'0' * 32}  a\n{'0' * 31}  b\n", r"list:2: .*no checksum"),
        ("\n# nothing\n", "names no file"),
        ("http://\n", r"list:1: .*no valid host"),
    ],
)
def test_a_bad_list_adds_nothing(queue, text, message):
    with pytest.raises(InvalidInput, match=message):
        queue.add("copy", [], "out", put("list", text))
    assert queue.status() == []


def test_a_bwlimit_covers_its_command_and_no_other(queue):
    for name in "abc":
        put(name, noise(MIB // 2))
    put("big").open("r+b").truncate(500 * MIB)
    slow = queue.copy("big", "slow/", bwlimit=100)
    until(lambda: partial_files("slow"))
    began = time.monotonic()
    queue.wait(queue.add("copy", list("abc"), "out/", bwlimit="1M"), PATIENCE)
    assert time.monotonic() - began > 1.3
    assert queue.remove(slow)[0].state == "removed"
