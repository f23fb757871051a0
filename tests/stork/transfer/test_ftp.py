"""FTP servers that differ from vsftpd."""

import pytest

from stork.errors import NotFound, PermanentError, TransientError
from stork.transfer import expand, remove
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy
from tests.stork.transfer.scripted import FtpServer


def listed(pool, server):
    pairs = expand(pool, Url.parse(f"{server.url}/d/"), Url.parse("/out"))
    return [(pair.source.name, pair.size) for pair in pairs]


def test_an_old_server_is_asked_for_a_port_and_its_address_is_ignored(bare_pool, serve, tmp_path):
    server = serve(FtpServer(SIZE="213 4", RETR=("226 Done", b"data"), PWD='257 "/home/ana"'))
    copy(bare_pool, f"{server.url}/~/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b"data"
    assert "RETR /home/ana/a" in server.requests


@pytest.mark.parametrize("retrieved", [("226 Done", b"ha"), ("426 Aborted", b"data"), "425 No", "421 Bye"])
def test_a_download_that_failed_is_neither_whole_nor_missing(bare_pool, serve, tmp_path, retrieved):
    with pytest.raises(TransientError):
        copy(bare_pool, f"{serve(FtpServer(SIZE='213 4', RETR=retrieved)).url}/a", tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_a_server_without_rest_starts_over(bare_pool, serve, tmp_path):
    data = content(3 * MIB)
    server = serve(FtpServer(SIZE=f"213 {len(data)}", MDTM="213 20240101000000", RETR=("226 Done", data)))
    transfer = Transfer(bare_pool, f"{server.url}/a", tmp_path / "a")
    transfer.stop_at(2 * MIB)
    assert transfer.run().moved == len(data)
    assert (tmp_path / "a").read_bytes() == data


def test_a_machine_listing_is_preferred(bare_pool, serve):
    lines = b"type=cdir; /d\r\nType=File;Size=3; a; b\r\ntype=dir; sub\r\n"
    server = serve(
        FtpServer(FEAT="211-Has\r\n MLST size;\r\n211 End", CWD="250 In", MLSD=("226 Done", lines))
    )
    assert listed(bare_pool, server) == [("a; b", 3)]


def test_a_listing_of_unknown_form_is_asked_for_name_by_name(bare_pool, serve):
    long, short = ("226 Done", b"01-01-24  10:00AM  3 a\r\n"), ("226 Done", b"a\r\n")
    assert listed(bare_pool, serve(FtpServer(CWD="250 In", LIST=long, NLST=short, SIZE="213 3"))) == [
        ("a", 3)
    ]


def test_a_listing_cannot_place_a_file_outside(bare_pool, serve):
    server = serve(FtpServer(CWD="250 In", LIST=("226 Done", b"-rw-r--r-- 1 a a 3 Jan 01 10:00 ../up\r\n")))
    with pytest.raises(PermanentError, match="would lead out of the folder"):
        listed(bare_pool, server)


def test_a_line_break_in_a_name_is_no_second_command(bare_pool, serve, tmp_path):
    server = serve(FtpServer())
    with pytest.raises(PermanentError, match="line break"):
        copy(bare_pool, f"{server.url}/a%0D%0ADELE%20b", tmp_path / "a")
    assert not any("DELE" in line for line in server.requests)


@pytest.mark.parametrize(
    ("said", "kind"), [("530 Not s3cr3t", PermanentError), ("530 Too many users", TransientError)]
)
def test_logins_that_fail(bare_pool, serve, tmp_path, said, kind):
    url = serve(FtpServer(PASS=said)).url.replace("//", "//ana:s3cr3t@")
    with pytest.raises(kind) as caught:
        copy(bare_pool, f"{url}/a", tmp_path / "a")
    assert "s3cr3t" not in str(caught.value)


def test_a_removal_that_is_denied_is_not_taken_for_done(bare_pool, serve):
    with pytest.raises(PermanentError, match="550") as caught:
        remove(bare_pool, Url.parse(f"{serve(FtpServer(SIZE='213 1', DELE='550 Denied')).url}/a"))
    assert not isinstance(caught.value, NotFound)


@pytest.mark.parametrize("protocol", ["file", "ftp", "sftp"])
def test_links_to_folders_are_not_emptied(pool, storage, protocol):
    store = storage.store(protocol)
    store.put("precious/a", b"a")
    store.put("tree/b", b"b")
    for name, target in {"loop": ".", "folder": "../precious", "file": "b", "broken": "none"}.items():
        (store.folder / "tree" / name).symlink_to(target)
    for name in ("tree/folder", "tree"):
        remove(pool, Url.parse(store.url(name)), recursive=True)
    assert store.names() == ["precious/a"]
