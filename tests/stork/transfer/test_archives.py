"""Members of archives as sources."""

import io
import os
import tarfile
import zipfile

import pytest

from dagman.common.transfer_errors import NotFound, PermanentError, TransientError
from stork.protocols import check_scheme, new_driver
from stork.transfer.deleting import remove
from stork.urls import Url
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree

MEMBERS = {"a.csv": b"1,2\n", "d/large": content(3 * MIB), "d/e/größe [1]#?%41": b"odd", "empty": b""}
KINDS = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz"]


def packed(kind, members=MEMBERS):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name, (2020, 1, 1, 0, 0, 0)), data)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{kind[4:]}") as archive:
            for name, data in members.items():
                entry = tarfile.TarInfo(f"./{name}")
                entry.size, entry.mtime = len(data), 1e9
                archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_a_pattern_and_the_whole(bare_pool, tmp_path, kind):
    members = MEMBERS | {"d/large": b"x" * 100_000}
    (tmp_path / "all").write_bytes(packed(kind, members))
    for pattern, out in (("", "whole"), ("*.csv", "some"), ("d/large", "some/")):
        copy_tree(bare_pool, f"{kind[:3]}://{pattern}::{tmp_path}/all", f"{tmp_path}/{out}")
    assert files_in(tmp_path / "whole") == members
    assert set(files_in(tmp_path / "some")) == {"a.csv", "large"}
    with pytest.raises(NotFound, match="in the archive"):
        copy(bare_pool, f"{kind[:3]}://missing::{tmp_path}/all", tmp_path / "b")


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
@pytest.mark.parametrize("protocol", ["https", "webdav", "ftp", "sftp", "s3"])
def test_the_archive_is_reached_as_any_file_is(pool, here, storage, protocol, kind):
    store = storage.store(protocol)
    store.put("all", packed(kind))
    copy_tree(pool, f"{kind[:3]}://::{store.url('all')}", here.url("out"))
    assert files_in(here.folder / "out") == MEMBERS


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("protocol", ["http", "sftp", "s3"])
def test_a_small_member_costs_little_of_a_large_archive(pool, here, storage, protocol, kind):
    store = storage.store(protocol, proxied=True)
    store.put("all", packed(kind))
    copy(pool, f"{kind}://a.csv::{store.url('all')}", here.url("a"))
    assert (here.get("a"), store.proxy.bytes["down"] < MIB / 2) == (b"1,2\n", True)


def test_a_server_without_ranges_sends_the_archive_once_for_all_members(pool, here, storage):
    store = storage.store("http", proxied=True)
    store.put("all", packed("zip"))
    copy_tree(pool, f"zip://::{store.url('all').replace('/test-', '/norange/test-')}", here.url("out"))
    assert files_in(here.folder / "out") == MEMBERS
    assert store.proxy.bytes["down"] < 7 * MIB  # and the try at a range may bring it too


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_a_broken_connection_is_no_damaged_archive(pool, here, storage, kind):
    store = storage.store("http", proxied=True)
    store.put("all", packed(kind))
    store.proxy.inject(Fault("close", 2 * MIB, "down"))
    transfer = Transfer(pool, f"{kind[:3]}://d/large::{store.url('all')}", here.url("a"))
    with pytest.raises(TransientError):
        transfer.run()
    transfer.run()
    assert here.get("a") == MEMBERS["d/large"]


def test_a_replaced_archive_is_read_anew(pool, here, storage):
    store = storage.store("ftp")
    for data in (b"one", b"two"):
        store.put("all", packed("zip", {"a": data}))
        copy(pool, f"zip://a::{store.url('all')}", here.url("a"))
        assert here.get("a") == data


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("zip", lambda data: data[:-30]),
        ("zip", lambda data: data[:MIB] + b"rot" + data[MIB + 3 :]),
        ("zip", lambda data: b"<html>Please log in</html>"),
        ("zip", lambda data: b""),
        ("tar", lambda data: data[:MIB]),
        ("tar", lambda data: data[: data.index(b"./d/large") // 512 * 512 - 1024]),
        ("tar.gz", lambda data: data[:-4]),
        ("tar.gz", lambda data: data[:MIB] + b"rot" + data[MIB + 3 :]),
    ],
)
def test_a_damaged_archive_is_never_taken_for_a_shorter_one(bare_pool, tmp_path, kind, spoil):
    (tmp_path / "all").write_bytes(spoil(packed(kind)))
    with pytest.raises(PermanentError, match="damaged"):
        copy_tree(bare_pool, f"{kind[:3]}://::{tmp_path}/all", tmp_path / "out")
    assert not (tmp_path / "out/d/large").exists()


def test_a_member_cannot_place_a_file_outside(bare_pool, tmp_path):
    (tmp_path / "all").write_bytes(packed("zip", {"../up": b"x", "/etc/abs": b"y"}))
    with pytest.raises(PermanentError, match="lead out"):
        copy_tree(bare_pool, f"zip://::{tmp_path}/all", tmp_path / "d/out")
    assert not (tmp_path / "d/up").exists()


def test_links_in_a_tar_lead_only_to_its_own_files(bare_pool, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("a")
    os.link(tmp_path / "in/a", tmp_path / "in/hard")
    for name, target in {"soft": "a", "outside": tmp_path / "in/a", "loop": "loop"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    with tarfile.open(tmp_path / "all", "w") as archive:
        archive.add(tmp_path / "in", "in")
    folder = Url.parse(f"tar://in/::{tmp_path}/all")
    found = dict(new_driver(folder, {}).entries(folder))
    assert {name for name, info in found.items() if info.problem} == {"outside", "loop"}
    for name in ("hard", "soft"):
        copy(bare_pool, folder.child(name).text, tmp_path / name)
        assert (tmp_path / name).read_text() == "a"


def test_a_member_keeps_its_time_and_is_as_private_as_its_archive(bare_pool, tmp_path):
    (tmp_path / "all").write_bytes(packed("tar", {"a": b"x"}))
    (tmp_path / "all").chmod(0o600)
    copy(bare_pool, f"tar://a::{tmp_path}/all", tmp_path / "a")
    assert ((tmp_path / "a").stat().st_mtime, (tmp_path / "a").stat().st_mode & 0o777) == (1e9, 0o600)


def test_an_archive_within_an_archive(bare_pool, tmp_path):
    (tmp_path / "all").write_bytes(packed("tar.gz", {"inner.zip": packed("zip", {"a": b"x"})}))
    copy(bare_pool, f"zip://a::tar://inner.zip::{tmp_path}/all", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b"x"


def test_members_can_only_be_read(bare_pool, tmp_path):
    (tmp_path / "all").write_bytes(packed("zip", {"a": b"x"}))
    url = Url.parse(f"zip://a::{tmp_path}/all")
    for action in (
        lambda: check_scheme(url, writing=True),
        lambda: copy(bare_pool, tmp_path / "all", url.text),
        lambda: remove(bare_pool, url),
    ):
        with pytest.raises(PermanentError, match="can only be read"):
            action()


def test_the_url_of_a_member_hides_secrets_and_belongs_to_the_archives_host():
    url = Url.parse("ZIP://./d/a b::https://ana:s3cr3t@example.org/all.zip?token=s3cr3t")
    assert (str(url), url.host_key) == ("zip://d/a b::https://ana@example.org/all.zip?...", "example.org:443")
    assert (Url.parse(url.text), url.name) == (url, "a b")
    assert Url.parse("tar://a::all.tar", "/data").text == "tar://a::file:///data/all.tar"


@pytest.mark.parametrize(
    "text",
    [
        "simplecache::s3://b/a",
        "zip://a::",
        "zip://a::d/",
        "zip://a::*.zip",
        pytest.param("zip://a::" * 5000 + "b", id="deep"),
    ],
)
def test_chains_that_mean_nothing_are_refused(text):
    with pytest.raises(PermanentError):
        Url.parse(text)
