"""OpenSSH's sftp-server with options and on disks that the test bed does not have."""

import struct
from contextlib import closing

import pytest

from dagman.common.transfer_errors import NoSpace, PermanentError, TransientError
from stork.protocols import new_driver
from stork.protocols.sftp.wire import Ask, SftpFailure, SftpReply, SftpSession
from stork.urls import Url
from tests.stork.transfer.copying import Transfer


@pytest.fixture
def read_only(monkeypatch):
    """With -R, the server names no extension that writes."""
    greet = SftpSession.greet

    def greet_read_only(session):
        greet(session)
        session.extensions -= {b"%b@openssh.com" % name for name in (b"fsync", b"posix-rename", b"hardlink")}

    monkeypatch.setattr(SftpSession, "greet", greet_read_only)


@pytest.fixture
def failing(monkeypatch):
    """Have requests of these kinds and extensions get the bare failure, on a disk with room for data."""

    def fail(*refused, free_files=9, flags=0):
        ask, answer, asked = SftpSession.ask, SftpSession.answer, {}

        def noting_ask(session, kind, *fields):
            name = fields[0] if kind == Ask.EXTENDED else kind
            request = ask(session, Ask.REALPATH, b".") if name in refused else ask(session, kind, *fields)
            asked[session, request] = name
            return request

        def changed_answer(session, request):
            reply, name = answer(session, request), asked[session, request]
            if name in refused:
                raise SftpFailure("the server answered: Failure")
            disk = struct.pack(">11Q", 4096, 4096, *[10**6] * 4, free_files, free_files, 0, flags, 255)
            return SftpReply(reply.kind, disk) if name == b"statvfs@openssh.com" else reply

        monkeypatch.setattr(SftpSession, "ask", noting_ask)
        monkeypatch.setattr(SftpSession, "answer", changed_answer)

    return fail


def test_a_read_only_server_still_serves_a_disk(storage, read_only):
    store = storage.store("sftp")
    store.put("a", b"x")
    store.put("d/a", b"x")
    (store.folder / "d").chmod(0o644)
    url = Url.parse(store.url())
    with closing(new_driver(url, storage.site)) as driver:
        assert driver.read(url.child("a")).info.has_ranges
        with pytest.raises(PermanentError, match="permission denied"):
            list(driver.entries(url.child("d")))
    (store.folder / "d").chmod(0o755)


@pytest.mark.parametrize(
    ("refused", "disk", "failure", "cause"),
    [
        ([Ask.OPEN], {"flags": 1}, PermanentError, "read-only"),
        ([Ask.OPEN], {"free_files": 0}, NoSpace, "no more files"),
        ([Ask.WRITE], {}, TransientError, "quota"),
        ([Ask.RENAME, b"posix-rename@openssh.com"], {}, TransientError, "does not rename"),
    ],
)
def test_the_cause_of_a_bare_failure(pool, here, storage, failing, refused, disk, failure, cause):
    store = storage.store("sftp")
    store.put("a", b"old")
    here.put("a", b"new")
    failing(*refused, **disk)
    with pytest.raises(failure, match=cause):
        Transfer(pool, here.url("a"), store.url("a")).run()
    assert store.get("a") == b"old"
