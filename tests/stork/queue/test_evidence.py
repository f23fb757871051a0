"""A request is done only if everything that it names has arrived, and is no more readable than it was."""

import os
import stat
import subprocess
import zipfile
from pathlib import Path

import pytest

from stork import InvalidInput, Queue
from tests.stork.queue.support import PATIENCE, Gate, end_of, put, stork, tree
from tests.stork.queue.test_crashes import serving


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def dated(path, content, seconds):
    os.utime(put(path, content), (seconds, seconds))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**/*.txt", {"a.txt", "x/b.txt", "x/y/c.txt"}),
        ("**.txt", {"a.txt", "x/b.txt", "x/y/c.txt"}),
        ("**/y/**", {"x/y/c.txt"}),
        ("**/**/c.txt", {"x/y/c.txt"}),
        ("*/*.txt", {"x/b.txt"}),
        ("x*", {"x/b.txt", "x/d.dat", "x/y/c.txt"}),
    ],
)
def test_patterns(queue, pattern, expected):
    for name in ("a.txt", "x/b.txt", "x/y/c.txt", "x/d.dat"):
        put(f"in/{name}")
    status = end_of(queue, queue.copy(f"in/{pattern}", "out/"))
    assert (status.state, status.files, tree("out").keys()) == ("done", len(expected), expected)


def test_no_files_is_no_success(queue):
    put("in/sub/a")
    os.mkdir("empty")
    ids = [
        queue.copy("in/*.txt", "out/"),
        queue.copy("in/*", "out/", recursive_copy=False),
        queue.copy("in/", "out/", include="*.txt"),
        queue.copy("mistyped/", "out/", mirrors=["empty/"]),
    ]
    causes = [
        "nothing matches",
        "but for folders",
        "nothing matches include",
        "mistyped/ could not be listed",
    ]
    for status, cause in zip(queue.wait(ids, PATIENCE), causes, strict=True):
        assert (status.state, cause in status.error) == ("failed", True)


def test_links_are_followed_but_not_in_circles_and_empty_folders_arrive(queue):
    put("in/a")
    put("real/b")
    os.makedirs("in/empty/inner")
    os.symlink("../real", "in/linked")
    os.symlink("../in", "real/back")
    os.symlink(".", "in/self")
    status = end_of(queue, queue.copy("in/", "out/"))
    assert (status.state, tree("out").keys()) == ("done", {"a", "linked/b"})
    assert "the link self and 1 more" in status.note
    assert os.path.isdir("out/empty/inner")


def test_an_odd_entry_fails_alone_and_a_retry_looks_at_it_again(queue):
    put("in/a")
    os.symlink("../later", "in/link")
    os.mkfifo("in/pipe")
    number = queue.copy("in/", "out/")
    status = end_of(queue, number)
    assert (status.state, status.files_done, status.files_failed) == ("failed", 1, 2)
    assert [cause.rpartition("/")[2] for cause in queue.failures(number)] == [
        "link: is a link to nothing",
        "pipe: is a device or a pipe, not a file",
    ]
    put("later/b")
    os.unlink("in/pipe")
    os.unlink("out/a")
    queue.retry(number)
    status = end_of(queue, number)
    assert (status.state, status.files, status.files_done, tree("out").keys()) == ("done", 2, 2, {"link/b"})


def test_two_files_for_one_name_are_refused_before_anything_is_queued(queue, web):
    with pytest.raises(InvalidInput, match="would both be copied to"):
        queue.add("copy", [web.url("get?id=1"), web.url("get?id=2")], "out/")
    assert queue.status() == []


def test_two_folders_with_one_name_in_both_keep_the_first(queue):
    for name in ("one/a", "one/same", "two/b", "two/same", "three/a"):
        put(name, name)
    ids = queue.add("copy", ["one/", "two/", "three/a"], "out/")
    for _ in range(2):
        statuses = queue.wait(ids, PATIENCE)
        assert sum(status.files_failed for status in statuses) == 2
        assert all("has another source for" in cause for one in ids for cause in queue.failures(one))
        assert tree("out").keys() == {"a", "b", "same"}
        queue.retry(ids)


def test_so_do_two_archives(queue):
    for name in ("one", "two"):
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            archive.writestr("same", name)
    ids = queue.add("copy", ["zip://*::one.zip", "zip://*::two.zip"], "out/")
    assert sorted(status.state for status in queue.wait(ids, PATIENCE)) == ["done", "failed"]


def test_so_do_two_nodes_that_start_together_even_with_a_retry():
    for name in ("one/same", "two/same"):
        put(name, name)
    put("d.stork", '[ dap_type = transfer; src_url = "$(JOB)/*"; dest_url = "out/" ]')
    put("d.dag", "DATA one d.stork\nDATA two d.stork\nRETRY ALL_NODES 1\n")
    ran = subprocess.run(["dag", "submit", "d.dag"], capture_output=True, text=True, timeout=PATIENCE)
    assert (ran.returncode, "has another source for" in ran.stdout + ran.stderr) == (1, True)


def test_requests_of_one_program_do_not_replace_each_others_files_by_chance(queue, web):
    gate = Gate()
    first = queue.copy(web.offer("1/a", b"one", gate), "out/")
    assert gate.reached.wait(PATIENCE)
    assert (
        "request 1 is copying another source"
        in end_of(queue, queue.copy(web.offer("2/a", b"two"), "out/")).error
    )
    gate.set()
    end_of(queue, first)
    assert (
        "request 1 has put another source's file" in end_of(queue, queue.copy(web.url("2/a"), "out/")).error
    )
    assert tree("out") == {"a": b"one"}
    assert end_of(queue, queue.copy(web.url("2/a"), "out/a")).ok
    with Queue(queue.folder) as later:
        assert end_of(later, later.copy(web.url("1/a"), "out/")).ok


IGNORING_CASE = """
from stork.protocols.local import LocalDriver
stat = LocalDriver.stat
LocalDriver.stat = lambda self, url: stat(self, url.parent.child(url.name.lower()) if "/out/" in url.path else url)
"""


def test_names_that_differ_in_case_fail_only_where_they_would_be_one(queue):
    put("in/README", "one")
    put("in/readme", "two")
    with serving(queue, IGNORING_CASE):
        assert end_of(queue, queue.copy("in/", "exact/")).files_done == 2
        assert "would clash with README" in end_of(queue, queue.copy("in/", "out/")).error
    assert tree("out") == {"README": b"one"}


def test_nothing_becomes_more_readable(queue):
    put("in/private/sub/a")
    put("in/key").chmod(0o644)
    put("in/secret").chmod(0o600)
    os.chmod("in/private", 0o700)
    put("open/private/other")
    put("open/key").chmod(0o600)
    queue.wait([queue.copy("in/", "new/"), queue.copy("in/", "open/")], PATIENCE)
    assert [mode_of(f"new/{name}") for name in ("private", "private/sub/a", "key", "secret")] == [
        0o700,
        0o644,
        0o644,
        0o600,
    ]
    assert [mode_of(f"open/{name}") for name in ("private", "private/sub/a", "key")] == [0o755, 0o600, 0o600]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
def test_what_one_group_could_read_is_not_opened_to_another(queue):
    put("a").chmod(0o640)
    os.chown("a", -1, 4321)
    end_of(queue, queue.copy("a", "b"))
    assert (os.stat("b").st_gid, mode_of("b")) == (4321, 0o640)


@pytest.mark.parametrize(
    ("there", "age", "attributes", "state", "left", "skipped"),
    [
        ("old", 0.5, {}, "done", "new", 0),
        ("new", 100, {}, "done", "new", 1),
        ("new", -100, {}, "done", "new", 1),
        ("old", -100, {}, "failed", "old", 0),
        ("longer", -100, {}, "failed", "longer", 0),
        ("old", -100, {"update": True}, "done", "old", 1),
        ("old", 100, {"update": True}, "done", "new", 0),
        ("old", -100, {"replace_newer": True}, "done", "new", 0),
    ],
)
def test_sync_only_copies_what_differs_and_asks_about_what_is_newer(
    queue, there, age, attributes, state, left, skipped
):
    dated("a", "new", 1e9 + 0.6)
    dated("b", there, 1e9 + 0.6 - age)
    status = end_of(queue, queue.copy("a", "b", sync_only=True, **attributes))
    assert (status.state, Path("b").read_text(), status.files_skipped) == (state, left, skipped)
    assert status.ok or "--update" in status.error


def test_sync_only_sees_a_change_that_kept_the_size_and_the_time(queue):
    for content in ("one", "two"):
        dated("a", content, 1e9)
        assert end_of(queue, queue.copy("a", "b", sync_only=True)).ok
        assert Path("b").read_text() == content
    said = stork("copy", "a", "b", "--sync-only", "--wait", "--queue", queue.folder).stdout
    assert "1 left alone with 3 B" in said


def test_files_that_were_found_the_same_are_not_read_again(queue, web):
    url = web.offer("a", b"same")
    put("a", "same")
    assert [end_of(queue, queue.copy(url, "a", sync_only=True)).files_skipped for _ in range(3)] == [1, 1, 1]
    assert len(web.gets) == 1
    web.offer("a", b"else")
    assert end_of(queue, queue.copy(url, "a", sync_only=True)).files_skipped == 0
    assert Path("a").read_text() == "else"
