"""What every protocol promises, on its real server."""

import hashlib

import pytest

from dagman.common.transfer_errors import HostDown, NotFound, PermanentError
from stork.transfer.deleting import remove
from stork.transfer.folders import free_space, stat
from stork.urls import Url
from tests.stork.servers import PROTOCOLS
from tests.stork.transfer.copying import MIB, REMOTE, Transfer, content, copy, copy_tree, sha256
from tests.waiting import until

ODD_NAMES = [
    "a b",
    " leading",
    "größe 数",
    "a#b",
    "a?b",
    "a%41",
    "a[1]",
    "a1",
    "a+b&c=d",
    "a::b",
    'it\'s "so"',
    "-rf",
    "$(x);y",
    ".hidden",
]


SECOND = ("apache-http", "apache", "xrootd-dav", "minio")  # other servers of the same protocols
FTP_SERVERS = ("proftpd", "ftpes", "ftps")
PLUG_INS = ("root", "azure")  # through fsspec
KINDS = (*PROTOCOLS, *SECOND, *FTP_SERVERS, *PLUG_INS)


@pytest.fixture(params=KINDS)
def store(request, storage):
    return storage.store(request.param)


@pytest.mark.parametrize("size", [0, 1, 70_000, 3 * MIB + 1])
def test_a_file_goes_there_and_back_through_new_folders(pool, here, store, size):
    here.put("a", content(size))
    assert copy(pool, here.url("a"), store.url("x/y/b"))[:3] == (size, size, False)
    assert (store.names(), store.get("x/y/b")) == (["x/y/b"], content(size))
    copy(pool, store.url("x/y/b"), here.url("back/c"), verify_size=True)
    assert (here.names(), here.get("back/c")) == (["a", "back/c"], content(size))


@pytest.mark.parametrize("protocol", [*REMOTE, "https", "webdavs"])
def test_any_pairing_is_copied_and_verified(pool, storage, store, protocol):
    other = storage.store(protocol)
    other.put("a", content(2 * MIB + 5))
    copy(pool, other.url("a"), store.url("b"), verify_checksum=True)
    assert (store.names(), store.get("b")) == (["b"], content(2 * MIB + 5))


def test_odd_names_are_written_listed_and_read(pool, here, store):
    # XRootD takes what follows a ? for options.
    names = [name for name in ODD_NAMES if store.kind not in ("xrootd-dav", "root") or "?" not in name]
    for name in names:
        here.put(f"in/d [1]/{name}", name.encode())
    copy_tree(pool, here.url("in"), store.url("there"))
    assert store.names() == sorted(f"there/d [1]/{name}" for name in names)
    copy_tree(pool, store.url("there"), here.url("out"))
    # nginx leaves hidden files out of its listings.
    expected = [name for name in names if store.kind not in ("http", "webdav") or name != ".hidden"]
    found = {path.name: path.read_text() for path in (here.folder / "out/d [1]").iterdir()}
    assert found == {name: name for name in expected}


def test_brackets_in_a_name_are_no_pattern(pool, store):
    store.put("a[1]", b"x")
    store.put("a1", b"y")
    remove(pool, Url.parse(store.url("a[1]")))
    assert store.names() == ["a1"]


def test_wildcards_and_folders(pool, here, store):
    for name in ("r1/a.txt", "r1/b.dat", "r2/c.txt", "r2/deep/d.txt", "top.txt"):
        store.put(name, b"x")
    copy_tree(pool, store.url("r*/*.txt"), here.url("star"), recursive=False)
    copy_tree(pool, store.url("r2/"), here.url("flat"), recursive=False)
    assert here.names() == ["flat/c.txt", "star/r1/a.txt", "star/r2/c.txt"]
    with pytest.raises(NotFound, match="nothing matches"):
        copy_tree(pool, store.url("*.none"), here.url("star"))


def test_removal(pool, store):
    for name in ("keep", "a.tmp", "tree/a", "tree/deep/b"):
        store.put(name, b"x")
    with pytest.raises(PermanentError, match="is a folder"):
        remove(pool, Url.parse(store.url("tree")))
    for name in ("*.tmp", "tree", "tree", "never there"):
        remove(pool, Url.parse(store.url(name)), recursive=True)
    assert store.names() == ["keep"]


def test_facts_are_always_fresh(pool, store):
    url = Url.parse(store.url("d/a"))
    with pytest.raises(NotFound):
        stat(pool, url)
    for size in (10, 20):
        store.put("d/a", content(size))
        assert stat(pool, url).size == size
    assert stat(pool, Url.parse(store.url("d"))).is_folder


def test_free_space_is_a_number_or_unknown(pool, store):
    free = free_space(pool, Url.parse(store.url("not/yet")))
    assert free > 0 if store.protocol in ("file", "sftp") else free is None


@pytest.mark.parametrize("name", ["missing", "missing/", "d/missing"])
def test_a_missing_source_fails_for_good(pool, here, store, name):
    store.put("d/a", b"x")
    with pytest.raises(NotFound, match="no such file"):
        copy_tree(pool, store.url(name), here.url("a"), recursive=False)
    assert here.names() == []


def test_a_folder_is_not_copied_as_a_file(pool, here, store):
    store.put("d/a", b"x")
    with pytest.raises(PermanentError, match="is a folder"):
        copy(pool, store.url("d"), here.url("a"))


@pytest.mark.parametrize("protocol", ["file", "http", "webdav", "ftp", "sftp", "proftpd", *PLUG_INS])
def test_a_file_never_replaces_a_folder(pool, here, storage, protocol):
    store = storage.store(protocol)
    store.put("d/precious", b"x")
    here.put("a", b"new")
    with pytest.raises(PermanentError, match=r"folder|directory"):
        copy(pool, here.url("a"), store.url("d"))
    assert store.get("d/precious") == b"x"


def test_an_older_file_stays_whole_until_the_new_one_is(pool, here, store):
    here.put("a", content(4 * MIB))
    store.put("b", b"old")
    seen = set()
    copy_in = Transfer(pool, here.url("a"), store.url("b"))
    copy_in.run(lambda *_: seen.add(store.get("b")))
    assert (seen, store.names(), store.get("b")) == ({b"old"}, ["b"], content(4 * MIB))


def test_a_copy_that_raises_half_way_publishes_nothing_and_can_be_discarded(pool, here, store):
    here.put("a", content(4 * MIB))
    transfer = Transfer(pool, here.url("a"), store.url("b"))
    transfer.stop_at(2 * MIB)
    assert store.get("b") is None
    transfer.discard()
    transfer.discard()
    until(lambda: not store.names(), "nothing is left")  # Apache deletes its own draft once it sees the cut


def test_a_destination_that_exists_follows_the_policy(pool, here, store):
    here.put("a", b"new")
    store.put("other", b"old")
    store.put("same", b"new")
    assert copy(pool, here.url("a"), store.url("other"), if_exists="skip").skipped
    assert copy(pool, here.url("a"), store.url("same"), if_exists="fail").skipped
    with pytest.raises(PermanentError, match="different file is already there"):
        copy(pool, here.url("a"), store.url("other"), if_exists="fail")
    assert (store.names(), store.get("other")) == (["other", "same"], b"old")


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_a_file_that_turns_up_meanwhile_is_not_replaced_against_the_policy(pool, here, store, size):
    here.put("a", content(size))
    with pytest.raises(PermanentError, match="already there"):
        transfer = Transfer(pool, here.url("a"), store.url("b"), if_exists="fail")
        transfer.run(lambda position, *_: position or store.put("b", b"theirs"))
    assert store.get("b") == b"theirs"


def test_an_attempt_that_was_published_but_never_recorded_is_not_repeated(pool, here, store):
    here.put("a", content(3 * MIB))
    transfer = Transfer(pool, here.url("a"), store.url("b"))
    transfer.run()
    assert transfer.run().skipped
    assert store.names() == ["b"]


def test_sync_only_copies_what_differs(pool, here, store):
    store.put("a", b"one")
    ends = (pool, store.url("a"), here.url("a"))
    assert [copy(*ends, sync_only=True).skipped for _ in range(2)] == [False, True]
    here.put("a", b"two")  # newer, and of the same size
    with pytest.raises(PermanentError, match="is newer"):
        copy(*ends, sync_only=True)
    assert copy(*ends, sync_only=True, if_newer="keep").skipped
    assert not copy(*ends, sync_only=True, if_newer="replace").skipped
    store.put("a", b"longer")
    assert not copy(*ends, sync_only=True).skipped
    assert here.get("a") == b"longer"


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_the_users_checksum_decides(pool, here, store, size):
    here.put("a", content(size))
    store.put("b", b"old")
    with pytest.raises(PermanentError, match=f"its md5 is {hashlib.md5(content(size)).hexdigest()}, not 000"):
        copy(pool, here.url("a"), store.url("b"), checksum="0" * 32)
    assert (store.names(), store.get("b")) == (["b"], b"old")
    copy(pool, here.url("a"), store.url("b"), checksum=sha256(content(size)), verify_checksum=True)
    assert store.get("b") == content(size)


@pytest.mark.parametrize("protocol", [*REMOTE, "proftpd", *PLUG_INS])
def test_an_outage_is_no_missing_file_and_ends_with_the_outage(pool, here, storage, protocol):
    store = storage.store(protocol, proxied=True)
    store.put("a", b"x")
    store.proxy.go_down()
    if protocol == "azure":  # its library tries by itself for over a minute
        pool.stall_seconds = 1
    with pytest.raises(HostDown):
        stat(pool, Url.parse(store.url("a")))
    with pytest.raises(HostDown):
        copy(pool, here.url("a"), store.url("a"), if_exists="skip", stall_seconds=pool.stall_seconds)
    store.proxy.come_up()
    assert copy(pool, store.url("a"), here.url("a")).size == 1


@pytest.mark.parametrize("protocol", ["http", "webdav", "sftp", "s3"])
def test_one_connection_serves_many_files(pool, here, storage, protocol):
    store = storage.store(protocol, proxied=True)
    for number in range(5):
        here.put(f"in/{number}", b"x")
    copy_tree(pool, here.url("in"), store.url("d"))
    copy_tree(pool, store.url("d"), here.url("out"))
    assert (len(here.names()), store.proxy.connections) == (10, 1)


@pytest.mark.parametrize("protocol", [*REMOTE, *FTP_SERVERS])
def test_a_refused_login_fails_for_good_and_shows_no_secret(pool, here, storage, protocol):
    url = Url.parse(storage.store(protocol).url("a"))
    user = "anonymous" if protocol == "ftp" else "nobody"
    here.put("a", b"x")
    with pytest.raises(PermanentError, match=r"login refused|access denied") as caught:
        copy(pool, here.url("a"), url._replace(login=f"{user}:s3cr3t").text)
    assert "s3cr3t" not in f"{caught.value} {caught.value!r} {caught.value.url!r}"
