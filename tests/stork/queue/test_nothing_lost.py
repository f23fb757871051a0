"""move and sync, where two names lead to one file or a listing is not the whole truth."""

import hashlib
import os
from pathlib import Path

import pytest

from stork import InvalidInput
from tests.stork.queue.support import end_of, put, tree
from tests.stork.servers import storage  # noqa: F401


@pytest.mark.parametrize("action", ["copy", "move"])
def test_no_file_is_written_into_its_own_source(queue, action):
    put("run/a", "outer")
    put("run/run/a", "inner")
    status = end_of(queue, getattr(queue, action)("run/", "./"))
    assert "into its own source folder" in status.error
    assert (Path("a").read_text(), Path("run/run/a").read_text()) == ("outer", "inner")
    assert tree("run").get("a") == (b"outer" if action == "copy" else None)


@pytest.mark.parametrize("protocol", ["sftp", "ftp", "webdav"])
def test_a_sync_spares_a_source_that_it_reaches_by_another_protocol(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    store.put("run/deep/a", b"data")
    status = end_of(queue, queue.sync(store.url("run/"), store.folder))
    assert "lies within the destination" in status.error
    assert store.names() == ["deep/a", "run/deep/a"]


def test_an_older_copy_of_the_source_is_still_deleted(queue):
    put("in/a")
    put("out/in/a")
    assert end_of(queue, queue.sync("in", "out")).files_deleted == 1
    assert os.listdir("out") == ["a"]


@pytest.mark.parametrize("target", ["kept", "kept/a"])
def test_a_sync_spares_what_its_source_links_to(queue, target):
    put("in/b")
    put("out/kept/a")
    os.symlink(f"../out/{target}", "in/link")
    assert "nothing was deleted" in end_of(queue, queue.sync("in", "out")).error
    assert end_of(queue, queue.sync("in", "out", exclude="/kept/")).ok
    assert Path("out/kept/a").exists()


@pytest.mark.parametrize("protocol", ["sftp", "ftp", "proftpd", "webdav"])
def test_a_link_to_the_source_is_not_taken_for_its_copy(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    store.put("real/a", b"data")
    store.put("links/other", b"")
    os.symlink("../real/a", store.folder / "links/a")
    assert end_of(queue, queue.move(store.url("real/"), store.url("links/"), sync_only=True)).ok
    assert (store.get("real/a"), store.get("links/a")) == (None, b"data")


@pytest.mark.parametrize("protocol", ["sftp", "ftp", "root"])
def test_a_file_is_not_written_in_place_through_a_link_to_itself(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    store.put("a", b"data")
    os.symlink("a", store.folder / "b")
    assert "a link to it" in end_of(queue, queue.move(store.url("a"), store.url("b"), inplace=True)).error
    assert store.get("a") == b"data"


def test_a_move_keeps_a_source_that_lacks_the_checksum_of_the_file_there(queue):
    put("a", "new")
    put("b", "old")
    checksum = f"md5:{hashlib.md5(b'old').hexdigest()}"
    assert not end_of(queue, queue.move("a", "b", checksum=checksum, replace_newer=True)).ok
    assert (Path("a").read_text(), Path("b").read_text()) == ("new", "old")


def test_a_star_in_the_current_folder_is_no_pattern(queue, monkeypatch):
    put("ab/c")
    monkeypatch.chdir(put("a*/c").parent)
    for add in (lambda: queue.delete("c"), lambda: queue.move("c", "d"), lambda: queue.move(".", "../d")):
        with pytest.raises(InvalidInput, match="taken for a pattern"):
            add()


def test_moves_that_would_lose_one_of_their_sources_are_refused(queue):
    put("x/a", "1")
    put("y/a", "2")
    with pytest.raises(InvalidInput, match="would both be copied"):
        queue.add("move", ["x/a", "y/a"], "out/", update=True)
    chain = [{"dap_type": "move", "src_url": a, "dest_url": b} for a, b in [("x/a", "y/a"), ("y/a", "z/a")]]
    with pytest.raises(InvalidInput, match="before that has been moved"):
        queue.submit(chain)


def test_neither_the_queue_nor_a_source_archive_is_deleted(queue, tmp_path_factory):
    other = put(tmp_path_factory.mktemp("other") / "a").parent
    for add in (lambda: queue.sync(other, "."), lambda: queue.move(".", other)):
        with pytest.raises(InvalidInput, match="its own queue"):
            add()
    assert end_of(queue, queue.sync(other, ".", exclude="/queue/")).ok
    with pytest.raises(InvalidInput, match="within its destination"):
        queue.sync("zip://::out/all.zip", "out/")


def test_a_pattern_that_matches_nothing_fails_beside_an_exclude(queue):
    put("in/a.txt")
    assert "nothing matches" in end_of(queue, queue.copy("in/*.fq", "out/", exclude="x")).error
    assert end_of(queue, queue.copy("in/*.txt", "out/", exclude="a.*")).ok


def test_a_star_in_a_list_moves_no_other_file(queue):
    put("in/a*")
    put("in/ab")
    with pytest.raises(InvalidInput, match="cannot hold a"):
        queue.add("move", ["in"], "out", from_list=put("list", "a*\n"))


@pytest.mark.parametrize("protocol", ["http", "webdav"])
def test_dot_files_that_nginx_does_not_list_are_kept_fresh(storage, open_queue, protocol):  # noqa: F811
    queue, store = open_queue(), storage.store(protocol)
    for name in ("a", ".env", ".git/head", "sub/.x"):
        store.put(name, b"newer")
    assert "begin with a dot" in end_of(queue, queue.copy(store.url(), "out/")).note
    for name in (".env", ".git/head", "sub/.x"):
        os.utime(put(f"out/{name}", "old"), (1, 1))
    assert end_of(queue, queue.check(store.url(), "out/")).files_failed == 3
    put("out/.gone")
    assert end_of(queue, queue.sync(store.url(), "out/")).files_deleted == 1
    assert tree("out") == tree(store.folder)
    assert end_of(queue, queue.move(store.url(), "moved/")).ok
    assert store.names() == [".env", ".git/head", "sub/.x"]


def test_a_sync_keeps_a_copy_that_its_store_lists_in_another_spelling(storage, open_queue):  # noqa: F811
    queue, store = open_queue(), storage.store("s3")
    put("in/a\\b")
    status = end_of(queue, queue.sync("in", store.url()))
    assert (status.ok, status.files_deleted) == (True, 0)
    assert end_of(queue, queue.check("in", store.url())).ok


@pytest.mark.parametrize("action", ["move", "sync", "delete"])
def test_nothing_is_deleted_through_a_linked_folder_on_xrootd(storage, open_queue, action):  # noqa: F811
    queue, store = open_queue(), storage.store("xrootd-dav")
    store.put("elsewhere/a", b"data")
    store.put("top/real/b", b"data")
    os.symlink("../elsewhere", store.folder / "top/link")
    top = store.url("top/")
    if action == "move":
        number = queue.move(top, "out/")
    elif action == "sync":
        number = queue.sync(put("in/c").parent, top)
    else:
        number = queue.delete(top, recursive_copy=True)
    assert "is a link to a folder" in end_of(queue, number).error
    assert store.get("elsewhere/a") == b"data"


def test_xrootd_lists_a_name_with_its_last_space(storage, open_queue):  # noqa: F811
    queue, store = open_queue(), storage.store("xrootd-dav")
    store.put("a", b"1")
    store.put("a ", b"2")
    assert end_of(queue, queue.copy(store.url(), "out/")).ok
    assert tree("out") == {"a": b"1", "a ": b"2"}
