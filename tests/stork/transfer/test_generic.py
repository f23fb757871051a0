"""Schemes that only fsspec knows."""

import threading
import time
import uuid
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import known_implementations

from stork.errors import NotFound, PermanentError, TransientError
from stork.transfer import Pool, expand, remove
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree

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
    with Pool({"fsspec": {"zip": {"fo": str(tmp_path / "all.zip")}}}) as pool:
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


def test_a_listing_of_many_pages_is_not_taken_for_silence(bare_pool, tmp_path, folder):
    def slowly(store, *arguments, **options):
        time.sleep(1.5)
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
    with Pool({"fsspec": {scheme: {"key": "s3cr3t"}}}) as pool, pytest.raises(TransientError) as caught:
        copy(pool, f"{scheme}://ana:hunter2@host/a", tmp_path / "a")
    assert str(caught.value) == f"{scheme}://host/a: RuntimeError: cannot use ... or ..."


def test_a_missing_plug_in_names_its_package(bare_pool, tmp_path, monkeypatch):
    monkeypatch.setitem(known_implementations, "absent", {"class": "absentfs.Store", "err": "Install it"})
    with pytest.raises(PermanentError, match="needs the Python package absentfs"):
        copy(bare_pool, "absent://a/b", tmp_path / "a")
    with pytest.raises(PermanentError, match="Did you mean webdav://"):
        copy(bare_pool, "webdva://a/b", tmp_path / "a")
