"""FTP servers that differ from vsftpd."""

from contextlib import closing

import pytest

from dagman.common.transfer_errors import HostDown, NotFound, PermanentError, TransientError
from stork.protocols import new_driver
from stork.transfer.deleting import remove
from stork.transfer.folders import expand
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy
from tests.stork.transfer.scripted import FtpServer, WebServer, reply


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
    long, short = ("226 Done", b"A.;1  3  1-JAN-2024 10:00 [ANA]\r\n"), ("226 Done", b"a\r\n")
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


def row(name, kind="-"):
    return f"{kind}rw-r--r-- 1 a a 3 Jan 01 10:00 {name}\r\n".encode()


def names_on(server):
    url = Url.parse(f"{server.url}/d/")
    with closing(new_driver(url, {})) as driver:
        return {name: info.problem or info.is_folder or info.size for name, info in driver.entries(url)}


@pytest.mark.parametrize(
    "with_option",
    [("226 Done", b""), ("226 Done", b"-a: No such file or directory\r\n"), "550 -a: not found", "501 No"],
)
def test_a_server_that_takes_the_option_of_list_for_a_name(serve, with_option):
    server = serve(FtpServer(CWD="250 In", LIST=("226 Done", row("a")), **{"LIST -a": with_option}))
    assert names_on(server) == {"a": 3}


def test_hidden_files_are_asked_for(serve):
    replies = {"LIST": ("226 Done", row("a")), "LIST -a": ("226 Done", row("a") + row(".b"))}
    assert names_on(serve(FtpServer(CWD="250 In", **replies))) == {"a": 3, ".b": 3}


@pytest.mark.parametrize("machine_listing", ["500 Unknown", "501 Not here", ("226 Done", b"")])
def test_a_machine_listing_that_is_promised_and_does_not_work(serve, machine_listing):
    replies = {"FEAT": "211-Has\r\n MLST size;\r\n211 End", "MLSD": machine_listing}
    assert names_on(serve(FtpServer(CWD="250 In", LIST=("226 Done", row("a")), **replies))) == {"a": 3}


def test_a_listing_that_is_cut_between_two_lines_is_made_whole(serve):
    replies = {"LIST": ("226 Done", row(".", "d") + row("a")), "NLST": ("226 Done", b"a\r\nb\r\n")}
    assert names_on(serve(FtpServer(CWD="250 In", SIZE="213 4", **replies))) == {"a": 3, "b": 4}


@pytest.mark.parametrize(
    "listing",
    [
        ("226 Done", row("a") + row("b")[:-4]),
        ("426 Aborted", row("a")),
        ("226-Output truncated to 1 matches\r\n226 1 matches total", row("a")),
        ("226 Transfer done (but failed to open directory).", b""),
        ("226 Done", b"<html>Please log in</html>\r\n"),
        "450 Busy",
        "550 Permission denied",
    ],
)
def test_a_listing_that_is_not_whole_is_not_the_folder(bare_pool, serve, listing):
    with pytest.raises((TransientError, PermanentError)) as caught:
        listed(bare_pool, serve(FtpServer(CWD="250 In", LIST=listing)))
    assert not isinstance(caught.value, NotFound)


@pytest.mark.parametrize(
    "listing", ["450 No files found", "550 No files found.", ("226 Done", b"total 0\r\n")]
)
def test_the_ways_in_which_servers_say_that_a_folder_is_empty(serve, listing):
    assert names_on(serve(FtpServer(CWD="250 In", LIST=listing))) == {}


def test_a_missing_folder_is_not_empty_though_the_server_would_list_it_so(bare_pool, serve):
    with pytest.raises(NotFound):
        listed(bare_pool, serve(FtpServer(LIST=("226 Done", b""))))


def test_the_listing_of_windows(serve):
    lines = b"01-01-24  10:00AM       <DIR>          my data\r\n01-01-2024  22:00               3 a b\r\n"
    assert names_on(serve(FtpServer(CWD="250 In", LIST=("226 Done", lines)))) == {"my data": True, "a b": 3}


def test_a_line_that_cannot_be_read_spoils_only_itself(serve):
    found = names_on(
        serve(FtpServer(CWD="250 In", LIST=("226 Done", row("a") + b"what\r\n" + row("p", "p"))))
    )
    assert (found["a"], found["p"], "cannot be understood" in found["what"]) == (
        3,
        "is a device or a pipe",
        True,
    )


def test_without_the_size_command_the_listing_shows_a_cut(bare_pool, serve, tmp_path):
    replies = {"CWD /d": "250 In", "LIST": ("226 Done", row("a")), "RETR": ("226 Done", b"ha")}
    with pytest.raises(TransientError, match="2 of 3"):
        copy(bare_pool, f"{serve(FtpServer(**replies)).url}/d/a", tmp_path / "a")


def test_a_server_that_is_full_of_users_is_down(bare_pool, serve, tmp_path):
    class Busy(FtpServer):
        def talk(self, connection):
            connection.sendall(b"421 Too many connections\r\n")

    with pytest.raises(HostDown):
        copy(bare_pool, f"{serve(Busy()).url}/a", tmp_path / "a")


@pytest.mark.parametrize(
    ("netrc", "user", "login"),
    [
        ("machine 127.0.0.1 protocol ftp login ana password one", "", ["USER ana", "PASS one"]),
        (
            "machine 127.0.0.1 login ana password one\nmachine 127.0.0.1 login bo password two",
            "bo@",
            ["USER bo", "PASS two"],
        ),
        ("machine 127.0.0.1 login ana password one", "ana:own@", ["USER ana", "PASS own"]),
        ("machine 127.0.0.1 login ana password one", "bo@", ["USER bo", "PASS "]),
        ("default login anonymous password me@here", "", ["USER anonymous", "PASS me@here"]),
        ("machine other login ana password one", "anonymous@", ["USER anonymous", "PASS ftp@example.com"]),
    ],
)
def test_the_login_comes_from_the_url_and_then_netrc(
    bare_pool, serve, tmp_path, monkeypatch, netrc, user, login
):
    (tmp_path / "netrc").write_text(netrc)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = serve(FtpServer(SIZE="213 4", RETR=("250 Done", b"data")))
    copy(bare_pool, f"{server.url.replace('//', f'//{user}')}/a", tmp_path / "a")
    assert server.requests[:2] == login


def test_a_proxy_that_fetches_files_and_opens_no_tunnel(bare_pool, serve, tmp_path, monkeypatch):
    proxy = serve(
        WebServer(lambda request: reply(403) if request.method == "CONNECT" else reply(200, b"data"))
    )
    monkeypatch.setenv("ftp_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "none.invalid")
    copy(bare_pool, "ftp://127.0.0.1:1/pub/a", tmp_path / "a")
    assert ((tmp_path / "a").read_bytes(), proxy.requests[-1][:2]) == (
        b"data",
        ("GET", "ftp://127.0.0.1:1/pub/a"),
    )
    with pytest.raises(PermanentError, match="only single files"):
        copy(bare_pool, tmp_path / "a", "ftp://127.0.0.1:1/pub/b")
