"""What SFTP keeps of a file, and servers that differ from OpenSSH's."""

import hashlib
import os
import shutil
import threading
from contextlib import closing

import paramiko
import pytest

from dagman.common.transfer_errors import PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.driver import Info
from stork.protocols.renaming import partial_of
from stork.protocols.sftp.driver import SftpDriver
from stork.protocols.sftp.wire import Ask, SftpSession
from stork.transfer import file_copy
from stork.transfer.driver_cache import DriverCache
from stork.transfer.folders import stat
from stork.urls import Url
from tests.stork.servers import Fault
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree
from tests.stork.transfer.sftp_server import Files, SftpServer
from tests.waiting import until


@pytest.fixture
def quirky(serve, tmp_path):
    """A pool, and the URL of the folder `there`, on a server with these quirks. `a` is a local file."""
    (tmp_path / "there").mkdir()
    (tmp_path / "a").write_bytes(b"new")

    def served(**quirks):
        server = serve(SftpServer(tmp_path, **quirks))
        return serve(DriverCache(server.site)), f"{server.url}{tmp_path}/there"

    return served


@pytest.fixture
def driver_for(storage, serve):
    return lambda url: serve(closing(new_driver(Url.parse(url), storage.site)))


def test_what_arrived_before_a_cut_is_kept_however_late_it_is_read(pool, here, storage):
    store = storage.store("sftp", proxied=True)
    store.put("a", content(8 * MIB))
    store.proxy.inject(Fault("close", 3 * MIB, "down"))
    earlier = set(threading.enumerate())

    def wait_for_the_cut(position, size, moved):  # as a busy machine does
        if moved:
            until(lambda: not any("paramiko" in repr(one) for one in set(threading.enumerate()) - earlier))

    with pytest.raises(TransientError):
        Transfer(pool, store.url("a"), here.url("b")).run(wait_for_the_cut)
    assert len(here.get(here.names()[0])) > 2.5 * MIB


def test_an_upload_keeps_its_time_and_is_synced_before_it_gets_its_name(pool, here, storage, monkeypatch):
    asked, ask = [], SftpSession.ask
    monkeypatch.setattr(SftpSession, "ask", lambda *all: asked.append(all[2:3]) or ask(*all))
    store = storage.store("sftp")
    here.put("a", b"x")
    os.utime(here.folder / "a", (1e9, 1e9 + 0.7))
    copy(pool, here.url("a"), store.url("a"))
    assert (store.folder / "a").stat().st_mtime == 1e9
    assert asked.index((b"fsync@openssh.com",)) < asked.index((b"posix-rename@openssh.com",))


def test_a_private_file_written_over_an_open_one_is_private_from_its_first_byte(storage, driver_for):
    store = storage.store("sftp")
    driver, url, seen = driver_for(store.url()), Url.parse(store.url("a")), []
    driver.write(url, iter([b"old"]), 0, Info(3, mode=0o644))

    def chunks():
        seen.append((store.folder / "a").stat().st_mode & 0o777)
        yield b"secret"

    driver.write(url, chunks(), 0, Info(6, mode=0o600))
    assert seen == [0o600]


def test_a_listing_explains_links_and_what_cannot_be_copied(storage, driver_for):
    store = storage.store("sftp")
    store.put("d/a", b"x")
    os.mkfifo(store.folder / "pipe")
    for name, target in {"folder": "d", "file": "d/a", "broken": "none", "itself": "itself"}.items():
        (store.folder / name).symlink_to(target)
    driver = driver_for(store.url())
    found = dict(driver.entries(Url.parse(store.url())))
    assert {name for name, info in found.items() if info.problem} == {"pipe", "broken", "itself"}
    assert (found["folder"].is_link, found["folder"].is_folder, found["file"].size) == (True, True, 1)
    assert driver.real_path(Url.parse(store.url("folder"))) == str((store.folder / "d").resolve())


def test_a_folder_that_cannot_be_entered_is_not_empty(storage, driver_for):
    store = storage.store("sftp")
    store.put("d/a", b"x")
    (store.folder / "d").chmod(0o744)
    with pytest.raises(PermanentError, match="permission denied"):
        list(driver_for(store.url()).entries(Url.parse(store.url("d"))))


def test_ranges_are_written_in_any_order_and_read_only_from_one_version(storage, driver_for):
    store, data = storage.store("sftp"), content(2 * MIB)
    one, other, url = driver_for(store.url()), driver_for(store.url()), Url.parse(store.url("a"))
    one.write(url, iter(()), 0, Info(0))
    other.write_range(url, iter([data[MIB:]]), MIB)
    one.write_range(url, iter([data[:MIB]]), 0)
    version = one.stat(url).version
    assert store.get("a") == data
    assert b"".join(other.read_range(url, 5, MIB + 9, version)) == data[5 : MIB + 9]
    store.put("a", content(2 * MIB, seed=1))
    with pytest.raises(TransientError, match="changed while"):
        list(other.read_range(url, 0, 9, version))


def test_a_shell_that_means_another_file_by_the_path_gives_no_checksum(storage, driver_for, monkeypatch):
    store = storage.store("sftp")
    store.put("a", content(5 * MIB))
    store.put("other", b"x")
    driver = driver_for(store.url())
    run = driver._printed_by
    monkeypatch.setattr(driver, "_printed_by", lambda line, _: run(line, f"{store.folder}/other\n".encode()))
    assert driver.digest(Url.parse(store.url("a")), "md5") == hashlib.md5(content(5 * MIB)).hexdigest()


def test_a_server_without_extensions_or_a_shell_takes_and_replaces_files(quirky, tmp_path):
    pool, url = quirky()
    copy(pool, tmp_path / "a", f"{url}/d/b")
    (tmp_path / "a").write_bytes(content(5 * MIB))
    copy(pool, tmp_path / "a", f"{url}/d/b", verify_checksum=True)
    copy(pool, f"{url}/d/b", tmp_path / "back")
    assert (os.listdir(tmp_path / "there/d"), (tmp_path / "back").read_bytes()) == (["b"], content(5 * MIB))


def test_a_server_that_refuses_times_still_takes_the_file(quirky, tmp_path):
    pool, url = quirky(chattr=lambda *_: paramiko.SFTP_PERMISSION_DENIED)
    copy(pool, tmp_path / "a", f"{url}/b")
    assert (tmp_path / "there/b").read_bytes() == b"new"


def test_a_server_that_passes_over_the_mode_of_a_new_file_is_told_again(quirky, tmp_path):
    pool, url = quirky()
    (tmp_path / "a").chmod(0o600)
    copy(pool, tmp_path / "a", f"{url}/b")
    assert (tmp_path / "there/b").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("code", ["SFTP_OP_UNSUPPORTED", "SFTP_PERMISSION_DENIED", "SFTP_FAILURE"])
@pytest.mark.parametrize("older", [None, b"old"])
def test_a_server_that_cannot_rename_names_the_way_to_write_in_place(quirky, tmp_path, code, older):
    pool, url = quirky(rename=lambda *_: getattr(paramiko, code))
    if older:
        (tmp_path / "there/b").write_bytes(older)
    with pytest.raises(PermanentError, match="--inplace"):
        copy(pool, tmp_path / "a", f"{url}/b")
    assert not older or (tmp_path / "there/b").read_bytes() == older
    copy(pool, tmp_path / "a", f"{url}/b", in_place=True)
    assert (tmp_path / "there/b").read_bytes() == b"new"


def test_a_rename_that_did_nothing_is_not_done(quirky, tmp_path):
    pool, url = quirky(rename=lambda *_: paramiko.SFTP_OK)
    with pytest.raises(TransientError, match="no file of this name"):
        copy(pool, tmp_path / "a", f"{url}/b")


def test_a_server_that_writes_only_whole_files_gets_a_cut_upload_again(quirky, tmp_path):
    def only_whole(self, path, flags, attr):
        resumes = flags & os.O_WRONLY and not flags & os.O_TRUNC
        return paramiko.SFTP_OP_UNSUPPORTED if resumes else Files.open(self, path, flags, attr)

    pool, url = quirky(open=only_whole)
    (tmp_path / "a").write_bytes(content(8 * MIB))
    transfer = Transfer(pool, tmp_path / "a", f"{url}/b")
    earlier = set(threading.enumerate())
    transfer.stop_at(6 * MIB)
    until(
        lambda: not any(isinstance(one, paramiko.SFTPServer) for one in set(threading.enumerate()) - earlier)
    )
    with pytest.raises(TransientError, match="starts over"):
        transfer.run()
    transfer.run()
    assert (tmp_path / "there/b").read_bytes() == content(8 * MIB)


def into_a_new_file(self, path, flags, attr):
    """As ProFTPD with HiddenStores: what is written goes to a file of its own, which then takes the name."""
    if not flags & os.O_WRONLY:
        return Files.open(self, path, flags, attr)
    handle = Files.open(self, f"{path}.new", flags, attr)
    if isinstance(handle, paramiko.SFTPHandle):
        handle.close = lambda: handle.writefile.close() or os.rename(f"{path}.new", path)
    return handle


def over_no_file(self, path, flags, attr):
    """As ProFTPD without AllowOverwrite."""
    is_refused = flags & os.O_WRONLY and os.path.exists(path)
    return paramiko.SFTP_PERMISSION_DENIED if is_refused else Files.open(self, path, flags, attr)


@pytest.mark.parametrize("habit", [into_a_new_file, over_no_file])
def test_a_server_that_writes_into_no_existing_file_gets_the_whole_in_one_go(
    quirky, tmp_path, monkeypatch, habit
):
    pool, url = quirky(open=habit)
    partial, data = partial_of(Url.parse(f"{url}/b"), "test"), content(3 * MIB)
    (tmp_path / "a").write_bytes(data)
    transfer = Transfer(pool, tmp_path / "a", f"{url}/b")
    transfer.run()
    (tmp_path / "there" / partial.name).write_bytes(data[: 2 * MIB])
    del transfer.token["verified"]
    with pytest.raises(TransientError, match="starts over"):
        transfer.run()
    (tmp_path / "there" / partial.name).write_bytes(b"of an earlier attempt")
    monkeypatch.setattr(SftpDriver, "can_write_ranges", True)
    monkeypatch.setattr(file_copy, "_WORTH_STREAMS", MIB)
    (tmp_path / "there/b").unlink()
    copy(pool, tmp_path / "a", f"{url}/b", streams=2)
    assert (os.listdir(tmp_path / "there"), (tmp_path / "there/b").read_bytes()) == (["b"], data)


def test_a_listing_of_bare_names_is_completed(quirky, tmp_path):
    def bare(self, path):
        listing = [paramiko.SFTPAttributes() for _ in os.listdir(path)]
        for entry, name in zip(listing, os.listdir(path), strict=True):
            entry.filename = name
        return listing

    pool, url = quirky(list_folder=bare)
    (tmp_path / "there/d").mkdir()
    (tmp_path / "there/d/b").write_bytes(b"x")
    copy_tree(pool, url, tmp_path / "out")
    assert (tmp_path / "out/d/b").read_bytes() == b"x"


def test_a_listing_that_fails_half_way_is_not_the_folder(storage, driver_for, monkeypatch):
    store = storage.store("sftp")
    for number in range(150):  # OpenSSH sends 100 at a time
        store.put(str(number), b"")
    pages, call = [], SftpSession.call

    def fail_the_second_page(session, kind, *fields):
        pages.append(kind)
        return call(session, kind, *([b"no handle"] if pages.count(Ask.READDIR) == 2 else fields))

    monkeypatch.setattr(SftpSession, "call", fail_the_second_page)
    with pytest.raises(TransientError, match="the server answered"):
        list(driver_for(store.url()).entries(Url.parse(store.url())))


def test_a_server_that_would_delete_a_full_folder_is_not_asked_to(serve, tmp_path):
    server = serve(SftpServer(tmp_path, rmdir=lambda _, path: shutil.rmtree(path) or paramiko.SFTP_OK))
    (tmp_path / "d").mkdir()
    (tmp_path / "d/precious").touch()
    url = Url.parse(f"{server.url}{tmp_path}/d")
    with closing(new_driver(url, server.site)) as driver, pytest.raises(PermanentError, match="not empty"):
        driver.remove_folder(url)
    assert (tmp_path / "d/precious").exists()


def test_the_home_folder_is_named_in_full_for_a_server_that_takes_no_relative_path(quirky, tmp_path):
    pool, url = quirky(canonicalize=lambda *_: str(tmp_path))
    assert stat(pool, Url.parse(url).with_path("/~/a")).size == 3


def test_a_password_is_given_to_a_server_that_asks_for_it_in_a_dialogue(quirky, tmp_path):
    class Dialogue(paramiko.ServerInterface):
        def get_allowed_auths(self, user):
            return "keyboard-interactive"

        def check_auth_interactive(self, user, methods):
            return paramiko.InteractiveQuery("", "", ("Password: ", False))

        def check_auth_interactive_response(self, answers):
            return paramiko.AUTH_SUCCESSFUL if answers == ["s3cr3t"] else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    pool, url = quirky(login=Dialogue)
    assert copy(pool, tmp_path / "a", f"{url}/b").size == 3
