"""Schemes that only fsspec knows."""

import gc
import os
import re
import threading
import tomllib
import uuid
import zipfile
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols import check_scheme
from stork.protocols.plugins import packages as plugins
from stork.transfer.deleting import remove
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import expand
from stork.transfer.walk import Walk
from stork.urls import Url
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.waiting import until

memory = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    path = f"/{uuid.uuid4().hex}"
    memory.pipe_file(f"{path}/a", content(2 * MIB))
    yield path
    memory.rm(path, recursive=True)


def plug_in(**methods):
    """The scheme of a new store that holds what `memory://` does, and differs by `methods`."""
    scheme = f"x{uuid.uuid4().hex}"
    strip = classmethod(
        lambda _, path: MemoryFileSystem._strip_protocol(path.split("://")[-1].split("@")[-1])
    )
    fsspec.register_implementation(
        scheme, type("PlugIn", (MemoryFileSystem,), {"_strip_protocol": strip, **methods})
    )
    return scheme


def test_a_tree_goes_there_and_back_and_is_removed(bare_pool, tmp_path, folder):
    (tmp_path / "in/d").mkdir(parents=True)
    for name in ("a[1]", "a1", "d/b"):
        (tmp_path / "in" / name).write_text(name)
    copy_tree(bare_pool, tmp_path / "in", f"memory:/{folder}/tree")
    remove(bare_pool, Url.parse(f"memory:/{folder}/tree/a[1]"))
    copy_tree(bare_pool, f"memory:/{folder}/tree", tmp_path / "out")
    found = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert sorted(path.read_text() for path in found) == ["a1", "d/b"]
    remove(bare_pool, Url.parse(f"memory:/{folder}/tree"), recursive=True)
    assert memory.find(folder) == [f"{folder}/a"]


def test_a_store_that_can_only_be_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("d/a", "x")
    with DriverCache({"fsspec": {"zip": {"fo": str(tmp_path / "all.zip")}}}) as pool:
        copy_tree(pool, "zip:///d", tmp_path / "out")
        with pytest.raises(NotFound):
            copy(pool, "zip:///d/b", tmp_path / "b")
    assert (tmp_path / "out/a").read_text() == "x"


def test_a_copy_that_raises_half_way_publishes_nothing(bare_pool, folder):
    transfer = Transfer(bare_pool, f"memory:/{folder}/a", f"memory:/{folder}/b", verify_checksum=True)
    transfer.stop_at(MIB)
    assert not memory.exists(f"{folder}/b")
    transfer.run()
    assert memory.cat(memory.find(folder)) == {f"{folder}/{name}": content(2 * MIB) for name in "ab"}


def test_a_call_that_hangs_inside_a_library_is_left_behind(bare_pool, tmp_path, folder):
    release = threading.Event()
    scheme = plug_in(_open=lambda *_, **__: release.wait())
    with pytest.raises(TransientError, match="no answer"):
        copy(bare_pool, f"{scheme}:/{folder}/a", tmp_path / "a", stall_seconds=0.2)
    release.set()


def test_a_listing_of_many_pages_is_not_taken_for_silence(bare_pool, tmp_path, folder, let_pass):
    def slowly(store, *arguments, **options):
        for _ in range(3):
            let_pass(bare_pool, 1)
        return MemoryFileSystem.ls(store, *arguments, **options)

    source = Url.parse(f"{plug_in(ls=slowly)}:/{folder}/")
    bare_pool.stall_seconds = 1
    assert [
        (pair.source.name, pair.size) for pair in expand(bare_pool, source, Url.parse(f"{tmp_path}/"))
    ] == [("a", 2 * MIB)]


@pytest.mark.parametrize(
    ("cause", "kind"), [(ConnectionRefusedError(111, "No"), TransientError), (None, NotFound)]
)
def test_an_outage_in_the_guise_of_a_missing_file(bare_pool, tmp_path, cause, kind):
    def info(self, path):
        raise FileNotFoundError(path) from cause

    with pytest.raises(kind):
        copy(bare_pool, f"{plug_in(info=info)}://a", tmp_path / "a")


def test_a_source_that_is_replaced_between_blocks_is_not_mixed(bare_pool, tmp_path, folder):
    version = [1]
    scheme = plug_in(info=lambda self, path: {**memory.info(path), "etag": version[0]})
    with pytest.raises(TransientError, match="changed while"):
        Transfer(bare_pool, f"{scheme}:/{folder}/a", tmp_path / "a").run(lambda *_: version.insert(0, 2))
    assert not (tmp_path / "a").exists()


def test_options_reach_the_plug_in_and_its_messages_lose_their_secrets(tmp_path):
    def info(self, path):
        raise RuntimeError(f"cannot use {self.storage_options['key']} or ana:hunter2")

    scheme = plug_in(info=info)
    with (
        DriverCache({"fsspec": {scheme: {"key": "s3cr3t"}}}) as pool,
        pytest.raises(TransientError) as caught,
    ):
        copy(pool, f"{scheme}://ana:hunter2@host/a", tmp_path / "a")
    assert str(caught.value) == f"{scheme}://host/a: RuntimeError: cannot use ... or ..."


def test_a_missing_plug_in_names_its_package(bare_pool, tmp_path, monkeypatch):
    monkeypatch.setitem(known_implementations, "absent", {"class": "absentfs.Store", "err": "Install it"})
    with pytest.raises(PermanentError, match="needs the Python package absentfs"):
        copy(bare_pool, "absent://a/b", tmp_path / "a")
    with pytest.raises(PermanentError, match="Did you mean webdav://"):
        copy(bare_pool, "webdva://a/b", tmp_path / "a")


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("root", "xrootd"), ("osdf", "pelican"), ("pelican", "pelican"), ("az", "azure"), ("gs", "gcs")],
)
def test_a_missing_plug_in_names_an_extra_that_installs_it(monkeypatch, scheme, extra):
    monkeypatch.setattr(fsspec, "registry", {})
    monkeypatch.setattr(plugins, "find_spec", lambda _: None)
    for text in (f"{scheme}://host/a", f"zip://a::{scheme}://host/all.zip"):
        with pytest.raises(PermanentError, match=rf"pip install 'dagman\[{extra}\]'"):
            check_scheme(Url.parse(text))
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert plugins.EXTRAS[extra][0].replace("_", "-") in project["optional-dependencies"][extra][0]


def test_a_half_written_file_is_not_stored_when_it_is_collected(pool, here, storage):
    store = storage.store("azure")
    here.put("a", content(12 * MIB))
    earlier = set(threading.enumerate())
    Transfer(pool, here.url("a"), store.url("b"), in_place=True).stop_at(10 * MIB)
    until(lambda: not any(one.name == "stork fsspec" for one in set(threading.enumerate()) - earlier))
    gc.collect()
    assert store.names() == []


def test_a_copy_that_the_store_has_only_begun_is_waited_for(bare_pool, tmp_path, folder):
    def begin_copy(store, old, new):
        store.pipe_file(new, b"")
        threading.Timer(0.3, lambda: store.pipe_file(new, store.cat_file(old))).start()

    scheme = plug_in(cp_file=begin_copy, mv=fsspec.AbstractFileSystem.mv)
    copy(bare_pool, f"memory:/{folder}/a", f"{scheme}:/{folder}/b")
    assert memory.cat(memory.find(folder)) == {f"{folder}/{name}": content(2 * MIB) for name in "ab"}


def test_a_store_that_can_neither_move_nor_copy_names_the_way_to_write_in_place(bare_pool, folder):
    def refuse(*_, **__):
        raise NotImplementedError

    ends = bare_pool, f"memory:/{folder}/a", f"{plug_in(cp_file=refuse, mv=refuse)}:/{folder}/b"
    with pytest.raises(PermanentError, match="--inplace"):
        copy(*ends)
    assert copy(*ends, in_place=True).size == 2 * MIB


def test_a_missing_folder_that_a_plug_in_lists_as_empty_is_missing(bare_pool, tmp_path, folder):
    with pytest.raises(NotFound):
        copy_tree(bare_pool, f"{plug_in(ls=lambda *_, **__: [])}:/{folder}/missing/", tmp_path / "out")


@pytest.mark.parametrize("name", ["a?b=c", "a#b"])
def test_a_name_that_a_plug_in_would_cut_short_is_refused(bare_pool, tmp_path, folder, name):
    scheme = plug_in(_strip_protocol=classmethod(lambda _, path: re.split("[?#]", path.split(":/")[-1])[0]))
    with pytest.raises(PermanentError, match="cannot carry"):
        copy(bare_pool, f"{scheme}:/{folder}/{name}", tmp_path / "a")


@pytest.mark.parametrize("name", ["a?b", "a?b=c"])
def test_a_name_that_xrootd_would_cut_short_is_refused(pool, here, storage, name):
    store = storage.store("root")
    store.put("a", b"precious")
    here.put("new", b"new")
    with pytest.raises(PermanentError, match="cannot carry"):
        copy(pool, here.url("new"), Url.parse(store.url()).child(name).text)
    assert store.get("a") == b"precious"


def test_azure_keeps_times_and_lists_no_neighbour(pool, here, storage):
    store = storage.store("azure")
    store.put("d2/other", b"x")
    here.put("a", b"x")
    os.utime(here.folder / "a", (1e9, 1e9))
    copy(pool, here.url("a"), store.url("d/a"))
    copy_tree(pool, store.url("d"), here.url("out"))
    assert (here.names(), (here.folder / "out/a").stat().st_mtime) == (["a", "out/a"], 1e9)


def test_a_wrong_key_fails_for_good_and_is_not_shown(pool, here, storage):
    store = storage.store("azure")
    options = storage.site["fsspec"]["az"]
    options["connection_string"] = re.sub(
        "AccountKey=[^;]*", "AccountKey=s3cr3t00", options["connection_string"]
    )
    with pytest.raises(PermanentError, match="access denied") as caught:
        copy(pool, store.url("a"), here.url("a"))
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_xrootd_resumes(pool, here, storage, direction):
    store = storage.store("root")
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", content(4 * MIB))
    transfer, earlier = Transfer(pool, source.url("a"), destination.url("b")), set(threading.enumerate())
    transfer.stop_at(3 * MIB)
    until(lambda: not any(one.name == "stork fsspec" for one in set(threading.enumerate()) - earlier))
    assert (transfer.run().moved, destination.get("b")) == (MIB, content(4 * MIB))


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_cut_connection_to_xrootd_is_never_taken_for_the_end(pool, here, storage, direction):
    store = storage.store("root", proxied=True)
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", content(4 * MIB))
    store.proxy.inject(Fault("cut", 2 * MIB + 1000, direction))
    transfer = Transfer(pool, source.url("a"), destination.url("b"))
    for _ in range(3):  # its client may mend the cut by itself
        with suppress(TransientError):
            transfer.run()
            break
        assert destination.get("b") is None
    assert (store.proxy.faults, destination.get("b")) == (1, content(4 * MIB))


def test_a_token_in_an_xrootd_url_goes_with_every_name_and_is_not_shown(pool, here, storage):
    store = storage.store("root")
    here.put("in/d/a", b"x")
    copy_tree(pool, here.url("in"), store.url("there/?authz=s3cr3t"))
    copy_tree(pool, store.url("there/?authz=s3cr3t"), here.url("out"))
    assert (store.names(), here.get("out/d/a")) == (["there/d/a"], b"x")
    with pytest.raises(NotFound) as caught:
        copy(pool, store.url("missing?authz=s3cr3t"), here.url("b"))
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_folder_of_an_xrootd_cluster_is_what_all_its_servers_hold(
    pool, here, storage, monkeypatch, is_partial
):
    store = storage.store("root")
    for name in ("d/a", "d/b", "d/both"):
        store.put(name, b"x")
    plug_in = fsspec.get_filesystem_class("root")
    port, whole = urlsplit(store.url()).port, plug_in._ls
    holdings = {f"{user}@127.0.0.1:{port}": names for user, names in (("one", "a both"), ("two", "b both"))}
    places = [SimpleNamespace(address=address) for address in (*holdings, f"none@127.0.0.1:{port}")]

    async def own_files(self, path, **options):
        if self.hostid.startswith("none@"):
            return await whole(self, f"{path}-not-here", **options)
        names = holdings.get(self.hostid, "").split()
        return [one for one in await whole(self, path, **options) if one["name"].rpartition("/")[2] in names]

    status = SimpleNamespace(ok=True, code=0)
    located = SimpleNamespace(ok=True, code=3 if is_partial else 0), places
    monkeypatch.setattr(plug_in, "_ls", own_files)
    monkeypatch.setattr("XRootD.client.FileSystem.protocol", lambda _: (status, SimpleNamespace(hostinfo=2)))
    monkeypatch.setattr("XRootD.client.FileSystem.deeplocate", lambda *_: located)
    with pytest.raises(TransientError, match="does not answer") if is_partial else nullcontext():
        copy_tree(pool, store.url("d/"), here.url("out"))
    assert here.names() == ([] if is_partial else ["out/a", "out/b", "out/both"])


def test_a_folder_that_xrootd_cannot_open_is_not_empty(pool, here, storage):
    store = storage.store("root")
    store.put("d/a", b"x")
    (store.folder / "d").chmod(0o711)
    with pytest.raises(PermanentError, match="cannot open"):
        copy_tree(pool, store.url("d/"), here.url("out"))


def test_a_private_file_stays_private_on_xrootd(pool, here, storage):
    store = storage.store("root")
    here.put("a", b"x")
    (here.folder / "a").chmod(0o600)
    copy(pool, here.url("a"), store.url("a"))
    assert (store.folder / "a").stat().st_mode & 0o077 == 0


def test_a_plug_in_whose_move_takes_a_folders_name_for_a_pattern(bare_pool, folder):
    scheme = plug_in(mv=lambda *arguments: fsspec.AbstractFileSystem.mv(*arguments))
    copy(bare_pool, f"memory:/{folder}/a", f"{scheme}:/{folder}/d[1]/b")
    assert memory.find(folder) == [f"{folder}/a", f"{folder}/d[1]/b"]


def test_no_deletion_on_xrootd_goes_through_a_link_that_it_shows_as_a_folder(pool, storage):
    store = storage.store("root")
    store.put("precious/a", b"a")
    store.put("tree/d/b", b"b")
    for name in ("tree/first", "tree/second"):
        (store.folder / name).symlink_to("../precious")
    walk = Walk(pool, Url.parse(store.url("tree/")), True, links="refuse")
    assert [entry.path for entry in walk if entry.problem] == ["first", "second"]
    for name in ("tree/*/*", "tree/first", "tree"):
        remove(pool, Url.parse(store.url(name)), recursive=True)
    assert (store.names(), os.listdir(store.folder)) == (["precious/a"], ["precious"])
