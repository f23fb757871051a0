"""The cache's folder: what it gives back, what it drops, and who fills it."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from dagman._backends.worker.files import cache as cache_module
from dagman._backends.worker.files.cache import LEAST_BYTES, HostCache, copy_through, source_of

SAMPLE = Path(__file__).parents[2] / "formats" / "cache-1"
SIZE = 10_000


def source(name="a", stamp="1", size=SIZE):
    return source_of(f"https://example.org/{name}", name, stamp, size, name)


def content(of):
    return (of.name.encode() * of.size)[: of.size]


@pytest.fixture
def get(tmp_path):
    """Fetch as a job would, and tell whether it came from the cache."""
    numbers = count()

    def fetch(cache, wanted):
        target = tmp_path / f"copy{next(numbers)}"
        is_hit, draft = cache.look_up(wanted, str(target))
        if not is_hit:
            with open(target, "xb") as file:
                file.write(content(wanted))
            if draft:
                with draft.filling():
                    draft.keep(str(target))
        assert target.read_bytes() == content(wanted)
        target.write_text("spoilt")
        return is_hit

    return fetch


@pytest.fixture
def cache(tmp_path):
    return HostCache(str(tmp_path / "base"), 3 * (SIZE + 4096))


def names(cache):
    return [entry.source for entry in cache.entries()]


def test_a_new_version_replaces_the_old(cache, get):
    assert [get(cache, source(stamp=stamp)) for stamp in "1122"] == [False, True, False, True]
    assert names(cache) == ["a"]


def test_what_was_used_longest_ago_goes_first_and_nothing_goes_for_a_file_that_cannot_fit(cache, get):
    for age, name in enumerate("cba", 1):
        get(cache, source(name))
        os.utime(f"{cache.folder}/{source(name).name}", (time.time() - 100 * age,) * 2)
    assert get(cache, source("a")) and not get(cache, source("d"))
    assert not any(get(cache, source("huge", size=5 * SIZE)) for _ in range(2))
    assert sorted(names(cache)) == ["a", "c", "d"]


def test_a_nearly_full_disk_is_given_back(cache, get, monkeypatch):
    get(cache, source("a"))
    monkeypatch.setattr(
        os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 1000, 50, 50, 0, 0, 0, 0, 255))
    )
    assert not get(cache, source("b"))
    assert (os.listdir(cache.folder), HostCache(os.path.dirname(cache.folder)).fault()) == ([], "")


def overwrite(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\0")


DAMAGE = {
    "content": lambda path: overwrite(path, 9000),
    "header": lambda path: overwrite(path, 3),
    "mode": lambda path: path.write_bytes(path.read_bytes().replace(b'"mode": 4', b'"mode": 5')),
    "cut": lambda path: os.truncate(path, 9000),
    "longer": lambda path: os.truncate(path, 90_000),
    "empty": lambda path: path.write_bytes(b""),
    "swapped": lambda path: shutil.copy(path.with_name(source("b").name), path),
    "folder": lambda path: (path.unlink(), path.mkdir()),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "all gone": lambda path: shutil.rmtree(path.parents[2]),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_fetched_again_and_mended(cache, get, how):
    get(cache, source("a"))
    get(cache, source("b"))
    DAMAGE[how](Path(cache.folder, source("a").name))
    assert [get(cache, source("a")) for _ in range(2)] == [False, True]


def test_a_folder_that_is_not_private_or_cannot_be_made_is_not_used(cache, get, tmp_path):
    get(cache, source())
    own = Path(cache.folder).parent
    assert [path.stat().st_mode & 0o077 for path in (own, *own.rglob("*"))] == [0, 0, 0]
    own.chmod(0o755)
    (tmp_path / "file").touch()
    for broken in (cache, HostCache(str(tmp_path / "file")), HostCache(str(tmp_path), 0)):
        assert not any(get(broken, source()) for _ in range(2))
    assert "yours alone" in cache.fault()


def test_a_variable_that_a_host_lacks_leads_to_the_default(monkeypatch):
    monkeypatch.delenv("DAGMAN_CACHE")
    monkeypatch.setenv("FAST", "/fast")
    assert HostCache("$FAST/x").folder.startswith("/fast/x/dagman-cache-")
    assert HostCache("/$NO_SUCH_DISK/x").folder == HostCache().folder


def test_of_many_at_once_one_fetches(cache, get, monkeypatch):
    monkeypatch.setattr(cache_module, "_HEADER_SECONDS", 120)
    barrier = threading.Barrier(12)

    def together(_):
        barrier.wait()
        return get(cache, source())

    with ThreadPoolExecutor(12) as threads:
        assert sorted(threads.map(together, range(12))) == [False] + [True] * 11


FILLER = """
import json, sys
from dagman._backends.worker.files.cache import CacheSource, HostCache
held = HostCache(sys.argv[1]).look_up(CacheSource(*json.loads(sys.argv[2])), sys.argv[1] + "/copy")
print(bool(held.draft), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("fate", ["killed", "silent"])
def test_a_filler_that_is_gone_blocks_nobody(cache, get, tmp_path, monkeypatch, fate):
    monkeypatch.setattr(cache_module, "SILENCE_SECONDS", 3600)
    command = [sys.executable, "-c", FILLER, str(tmp_path / "base"), json.dumps(source())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as filler:
        assert filler.stdout.readline() == b"True\n"
        cache.clear()
        assert [entry.is_filling for entry in cache.entries()] == [True]
        if fate == "killed":
            filler.kill()
        else:
            os.utime(next(Path(cache.folder).iterdir()), (1, 1))
        assert [get(cache, source()) for _ in range(2)] == [False, True]
    assert os.listdir(cache.folder) == [source().name]


def test_a_common_file_on_another_file_system_is_read_once_until_it_changes(tmp_path, monkeypatch):
    far = Path("/dev/shm", f"dagman-test-{os.urandom(6).hex()}")
    if not os.access(far.parent, os.W_OK) or far.parent.stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    read, copy = [], shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", lambda *ends: read.append(copy(*ends)))
    try:
        for number, letter in enumerate([b"a", None, b"b", None]):
            if letter:
                far.write_bytes(letter * LEAST_BYTES)
                os.utime(far, (1, 1))
            copy_through(HostCache(), str(far), str(far), str(tmp_path / str(number)))
            assert (tmp_path / str(number)).read_bytes() == far.read_bytes()
    finally:
        far.unlink()
    assert len(read) == 2


def test_the_stored_sample_is_used(tmp_path):
    cache = HostCache()
    assert not cache.fault()
    shutil.copytree(SAMPLE, cache.folder, dirs_exist_ok=True)
    wanted = source_of("https://example.org/a", "https://example.org/a", '"etag"', 6, "")
    assert cache.look_up(wanted, str(tmp_path / "copy")).is_hit
    assert ((tmp_path / "copy").read_text(), names(cache)) == ("hello\n", ["https://example.org/a"])


def test_dag_cache_shows_and_clears_and_spares_other_files(get, tmp_path):
    def dag(*words):
        return subprocess.check_output(["dag", "cache", *words], cwd=tmp_path, text=True)

    (tmp_path / "dagman.toml").write_text('[local]\ncache_size = "2G"\n')
    get(cache := HostCache(), source("genome"))
    Path(cache.folder, "notes").touch()
    head, row = dag().splitlines()
    assert cache.folder in head and row.endswith("genome")
    (shown,) = json.loads(dag("--clear", "--json"))["caches"]
    assert (shown["limit"], shown["entries"], os.listdir(cache.folder)) == (2 << 30, [], ["notes"])
