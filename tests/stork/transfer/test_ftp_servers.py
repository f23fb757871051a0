"""FTP and FTPS on real servers: the test beds' two, and pyftpdlib with the quirks that a test gives it."""

import os
import re
import subprocess
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from dagman.common.transfer_errors import Cancelled, NoSpace, PermanentError, TransferError, TransientError
from stork.protocols import new_driver
from stork.protocols.driver import Info
from stork.transfer.deleting import remove
from stork.transfer.driver_cache import DriverCache
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content, copy, copy_tree, holds_a_mib
from tests.waiting import until

pytest.importorskip("pyftpdlib")
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer


@contextmanager
def running(folder, base=FTPHandler, without=(), **quirks):
    authorizer = DummyAuthorizer()
    authorizer.add_user("ana", "s3cr3t", str(folder), perm="elradfmwMT")
    commands = {name: value for name, value in base.proto_cmds.items() if name not in without}
    handler = type("Quirky", (base,), {"authorizer": authorizer, "proto_cmds": commands, **quirks})
    server, done = FTPServer(("127.0.0.1", 0), handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve, daemon=True)).start()
    yield f"ftp://ana:s3cr3t@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()


@pytest.fixture
def quirky(serve, tmp_path):
    """The URL of the folder `there` on such a server. `a` is a local file."""
    (tmp_path / "there").mkdir()
    (tmp_path / "a").write_bytes(b"new")
    return lambda **quirks: serve(running(tmp_path / "there", **quirks))


def answering(text):
    return lambda handler, *_, **__: handler.respond(text)


def new_certificate(path):
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", f"{path}.key", "-out", path]
    subprocess.run(["openssl", "req", *options.split(), *names], check=True, capture_output=True)
    return str(path)


@pytest.mark.parametrize("kind", ["ftp", "proftpd"])
def test_an_upload_keeps_its_time(pool, here, storage, kind):
    store = storage.store(kind)
    here.put("a", b"x")
    os.utime(here.folder / "a", (1e9, 1e9 + 0.7))
    copy(pool, here.url("a"), store.url("a b"))
    assert (store.folder / "a b").stat().st_mtime == 1e9


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
@pytest.mark.parametrize("without", [(), ("MLST", "MLSD")])
def test_modes_are_kept_both_ways(bare_pool, quirky, tmp_path, mode, without):
    url = quirky(without=without)
    (tmp_path / "a").chmod(mode)
    copy(bare_pool, tmp_path / "a", f"{url}/b")
    copy(bare_pool, f"{url}/b", tmp_path / "back")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("there/b", "back")] == [mode, mode]


def test_a_private_file_is_private_from_its_first_byte(storage):
    store, seen = storage.store("proftpd"), []

    def chunks():
        seen.append((store.folder / "a").stat().st_mode & 0o777)
        yield b"secret"

    url = Url.parse(store.url("a"))
    with closing(new_driver(url, storage.site)) as driver:
        driver.write(url, chunks(), 0, Info(6, mode=0o600))
    assert seen == [0o600]


def test_many_files_of_a_folder_learn_their_modes_from_one_listing(bare_pool, quirky, tmp_path):
    asked = []
    url = quirky(without=("MLST", "MLSD"), ftp_STAT=lambda *all: asked.append(1) or FTPHandler.ftp_STAT(*all))
    for number in range(40):
        (tmp_path / f"there/{number}").touch(0o600)
    copy_tree(bare_pool, f"{url}/", tmp_path / "out")
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()} == {0o600}
    assert len(asked) < 30


@pytest.mark.parametrize("kind", ["file", "ftp", "proftpd", "sftp"])
def test_linked_folders_are_copied_once_and_never_emptied(pool, here, storage, kind):
    store = storage.store(kind)
    store.put("precious/a", b"a")
    store.put("tree/b", b"b")
    for name, target in {"folder": "../precious", "file": "b"}.items():
        (store.folder / "tree" / name).symlink_to(target)
    copy_tree(pool, store.url("tree"), here.url("out"))
    assert here.names() == ["out/b", "out/file", "out/folder/a"]
    for name, target in {"loop": ".", "broken": "none", "second": "../precious"}.items():
        (store.folder / "tree" / name).symlink_to(target)
    for name in ("tree/second", "tree"):
        remove(pool, Url.parse(store.url(name)), recursive=True)
    assert store.names() == ["precious/a"]


@pytest.mark.parametrize("kind", ["ftp", "proftpd"])
@pytest.mark.parametrize("name", ["a ", "a\\b", "a*", "{a,b}", "a -> b", "-a", "a;type=a", "caf\udce9"])
def test_a_name_that_a_server_could_misread_is_kept_or_fails_and_harms_no_other(
    pool, here, storage, kind, name
):
    store = storage.store(kind)
    store.put("d/a", b"precious")
    here.put("new", b"new")
    try:
        copy(pool, here.url("new"), Url.parse(store.url("d")).child(name).text)
    except PermanentError:
        assert store.get(f"d/{name}") is None
    else:
        copy_tree(pool, store.url("d"), here.url("out"))
        assert (store.get(f"d/{name}"), here.get(f"out/{name}")) == (b"new", b"new")
    assert store.get("d/a") == b"precious"


@pytest.mark.parametrize("older", [None, b"old"])
@pytest.mark.parametrize(
    "quirks",
    [{"without": ("RNFR", "RNTO")}, {"ftp_RNTO": answering("553 Not allowed")}],
    ids=["unknown", "denied"],
)
def test_a_server_that_cannot_rename_names_the_way_to_write_in_place(
    bare_pool, quirky, tmp_path, quirks, older
):
    url = quirky(**quirks)
    if older:
        (tmp_path / "there/b").write_bytes(older)
    with pytest.raises(PermanentError, match="--inplace"):
        copy(bare_pool, tmp_path / "a", f"{url}/b")
    assert not older or (tmp_path / "there/b").read_bytes() == older
    copy(bare_pool, tmp_path / "a", f"{url}/b", in_place=True)
    assert (tmp_path / "there/b").read_bytes() == b"new"


def test_a_server_that_renames_onto_no_file(bare_pool, quirky, tmp_path):
    def rename(handler, path):
        handler.respond("550 Exists") if os.path.exists(path) else FTPHandler.ftp_RNTO(handler, path)

    (tmp_path / "there/b").write_bytes(b"old")
    copy(bare_pool, tmp_path / "a", f"{quirky(ftp_RNTO=rename)}/b")
    assert (os.listdir(tmp_path / "there"), (tmp_path / "there/b").read_bytes()) == (["b"], b"new")


def test_a_rename_that_did_nothing_is_not_done(bare_pool, quirky, tmp_path):
    with pytest.raises(TransientError, match="no file of this name"):
        copy(bare_pool, tmp_path / "a", f"{quirky(ftp_RNTO=answering('250 Renamed'))}/b")


def test_a_server_without_rest_is_appended_to(bare_pool, quirky, tmp_path):
    (tmp_path / "a").write_bytes(content(4 * MIB))
    restarts = []

    def rest(handler, place):  # the first is for reading back the partial file's end
        restarts.append(place)
        FTPHandler.ftp_REST(handler, place) if len(restarts) == 1 else handler.respond("501 Not for uploads")

    stopped = threading.Event()
    url = quirky(ftp_REST=rest, on_disconnect=lambda _: stopped.set())
    transfer = Transfer(bare_pool, tmp_path / "a", f"{url}/b")
    transfer.stop_at(3 * MIB, holds_a_mib(tmp_path / "there"))
    until(stopped.is_set)
    assert transfer.run().moved < 4 * MIB
    assert (tmp_path / "there/b").read_bytes() == content(4 * MIB)


def test_a_server_that_resumes_no_upload_gets_it_again(bare_pool, quirky, tmp_path):
    def store(handler, path, mode="w"):  # as ProFTPD does by default
        if mode == "a" or handler._restart_position:
            return handler.respond("451 Append/Restart not permitted, try again")
        return FTPHandler.ftp_STOR(handler, path, mode)

    (tmp_path / "a").write_bytes(content(4 * MIB))
    transfer = Transfer(bare_pool, tmp_path / "a", f"{quirky(ftp_STOR=store)}/b")
    transfer.stop_at(3 * MIB, holds_a_mib(tmp_path / "there"))
    with pytest.raises(TransientError, match="starts over"):
        transfer.run()
    transfer.run()
    assert (tmp_path / "there/b").read_bytes() == content(4 * MIB)


def into_a_new_file(handler, path, mode="w"):
    """As ProFTPD with HiddenStores, and Pure-FTPd with NoTruncate."""
    Path(path).unlink(missing_ok=True)
    return FTPHandler.ftp_STOR(handler, path, mode)


def over_no_file(handler, path, mode="w"):
    """As ProFTPD without AllowOverwrite."""
    if os.path.exists(path) and mode != "a":
        handler._restart_position = 0
        return handler.respond(f"550 {handler.fs.fs2ftp(path)}: Overwrite permission denied")
    return FTPHandler.ftp_STOR(handler, path, mode)


@pytest.mark.parametrize("habit", [into_a_new_file, over_no_file])
def test_a_private_file_stays_so_on_a_server_that_writes_into_no_existing_one(
    bare_pool, quirky, tmp_path, habit
):
    there, open_to_others = tmp_path / "there", []

    def received(handler, path):
        if (
            os.path.getsize(path)
            and os.stat(path).st_mode & 0o044
            and Path(path).parent.stat().st_mode & 0o011
        ):
            open_to_others.append(path)

    there.chmod(0o755)
    (tmp_path / "a").chmod(0o600)
    copy(bare_pool, tmp_path / "a", f"{quirky(ftp_STOR=habit, on_file_received=received)}/b")
    assert not open_to_others
    assert os.listdir(tmp_path / "there") == ["b"]
    assert ((tmp_path / "there/b").read_bytes(), (tmp_path / "there/b").stat().st_mode & 0o777) == (
        b"new",
        0o600,
    )


@pytest.mark.parametrize("is_given_up", [False, True])
def test_a_private_folder_goes_when_its_cut_upload_ends(bare_pool, quirky, tmp_path, is_given_up):
    url, data = quirky(ftp_STOR=over_no_file), content(3 * MIB)
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "a").chmod(0o600)
    transfer = Transfer(bare_pool, tmp_path / "a", f"{url}/b")
    transfer.stop_at(2 * MIB)
    (folder,) = (tmp_path / "there").iterdir()
    assert (folder.is_dir(), folder.stat().st_mode & 0o777) == (True, 0o700)
    if is_given_up:
        transfer.discard()
    else:
        (partial,) = folder.iterdir()
        partial.unlink()  # the server may still be writing to it
        partial.write_bytes(data[:MIB])
        assert transfer.run().moved == 2 * MIB
    assert {path.name: path.read_bytes() for path in folder.parent.iterdir()} == (
        {} if is_given_up else {"b": data}
    )


def test_a_private_file_is_not_sent_where_nothing_can_hide_it(bare_pool, quirky, tmp_path):
    (tmp_path / "a").chmod(0o600)
    url = quirky(ftp_STOR=into_a_new_file, ftp_MKD=answering("550 Permission denied"))
    with pytest.raises(PermanentError, match="others could read"):
        copy(bare_pool, tmp_path / "a", f"{url}/b")
    assert os.listdir(tmp_path / "there") == []


@pytest.mark.parametrize(("name", "taken_for"), [("b%20", "b_"), ("b%09c", "b_c"), ("b%7F", "b_")])
def test_a_name_that_pure_ftpd_would_change_spares_the_other_file(
    bare_pool, quirky, tmp_path, name, taken_for
):
    def rename_to(handler, path):
        return FTPHandler.ftp_RNTO(handler, re.sub("[\t\x7f]| $", "_", path))

    (tmp_path / "there" / taken_for).write_bytes(b"old")
    url = quirky(ftp_RNTO=rename_to, ftp_FEAT=answering("211-Extensions\r\n ESTA\r\n211 End"))
    with pytest.raises(PermanentError, match="another file"):
        copy(bare_pool, tmp_path / "a", f"{url}/{name}")
    assert (tmp_path / "there" / taken_for).read_bytes() == b"old"


def test_a_quota_is_told_apart(bare_pool, quirky, tmp_path):
    with pytest.raises(NoSpace):
        copy(bare_pool, tmp_path / "a", f"{quirky(ftp_STOR=answering('552 Quota exceeded'))}/b")


def test_a_last_reply_that_never_comes_can_be_cancelled(bare_pool, quirky, tmp_path):
    def respond(handler, text, **options):
        attempt.cancel() if text.startswith("226") else FTPHandler.respond(handler, text, **options)

    attempt = Transfer(bare_pool, tmp_path / "a", f"{quirky(respond=respond)}/b").attempt()
    with pytest.raises(Cancelled):
        attempt.run()


@pytest.mark.parametrize(
    "quirks",
    [
        {"without": ("EPSV",), "masquerade_address": "127.0.0.9"},
        {"ftp_EPSV": answering("229 Entering Extended Passive Mode (|||1|)")},
    ],
    ids=["private address", "closed port"],
)
def test_passive_modes_that_do_not_work_as_announced(bare_pool, quirky, tmp_path, quirks):
    assert copy(bare_pool, tmp_path / "a", f"{quirky(**quirks)}/b").size == 3


def test_a_server_without_a_passive_mode_is_reached_by_the_step_in_the_message(quirky, tmp_path, monkeypatch):
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    (tmp_path / ".curlrc").touch()
    url = quirky(without=("EPSV", "PASV"))
    with DriverCache() as pool, pytest.raises(PermanentError, match='ftp-port = "-"'):
        copy(pool, tmp_path / "a", f"{url}/b")
    (tmp_path / ".curlrc").write_text('ftp-port = "-"\n')
    with DriverCache() as pool:
        assert copy(pool, tmp_path / "a", f"{url}/b").size == 3


@pytest.mark.parametrize("scheme", ["ftp", "ftps"])
def test_a_server_that_insists_on_explicit_tls_gets_it(pool, here, storage, scheme):
    store = storage.store("ftpes")
    store.put("a", b"x")
    assert copy(pool, store.url("a").replace("ftpes:", f"{scheme}:"), here.url("a")).size == 1


def test_a_server_that_insists_on_tls_for_data_alone_gets_it(quirky, tmp_path):
    own = new_certificate(tmp_path / "server")
    url = quirky(
        base=TLS_FTPHandler, certfile=own, keyfile=f"{own}.key", ssl_context=None, tls_data_required=True
    )
    with DriverCache({"http": {"ca_file": own}}) as pool:
        assert copy(pool, tmp_path / "a", f"{url}/b").size == 3


@pytest.mark.parametrize("scheme", ["ftpes", "ftps"])
def test_no_password_goes_to_a_server_without_tls(bare_pool, quirky, tmp_path, scheme):
    passwords = []
    url = quirky(without=("AUTH",), ftp_PASS=lambda _, password: passwords.append(password))
    with pytest.raises(PermanentError, match="no TLS"):
        copy(bare_pool, tmp_path / "a", f"{url.replace('ftp:', f'{scheme}:')}/b")
    assert passwords == []


@pytest.mark.parametrize("kind", ["ftpes", "ftps"])
def test_a_certificate_that_nobody_vouches_for_is_refused(bare_pool, here, storage, kind):
    with pytest.raises(PermanentError, match="bad certificate"):
        copy(bare_pool, storage.store(kind).url("a"), here.url("a"))


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_cut_transfer_resumes_under_tls(pool, here, storage, direction):
    store = storage.store("ftps")
    source, destination = (store, here) if direction == "down" else (here, store)
    source.put("a", content(4 * MIB))
    transfer = Transfer(pool, source.url("a"), destination.url("b"))
    transfer.stop_at(3 * MIB, holds_a_mib(destination.folder))
    assert transfer.run().moved < 4 * MIB
    assert destination.get("b") == content(4 * MIB)


def test_a_client_certificate(quirky, tmp_path):
    from OpenSSL import SSL

    own, client = new_certificate(tmp_path / "server"), new_certificate(tmp_path / "client")
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.use_certificate_file(own)
    context.use_privatekey_file(f"{own}.key")
    context.load_verify_locations(client)
    context.set_session_id(b"test")
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT)
    url = quirky(base=TLS_FTPHandler, certfile=own, ssl_context=context).replace("ftp:", "ftpes:")
    with (
        DriverCache({"http": {"ca_file": own}}) as pool,
        pytest.raises(TransferError, match="client certificate"),
    ):
        copy(pool, tmp_path / "a", f"{url}/b")
    with DriverCache({"http": {"ca_file": own, "cert_file": client, "key_file": f"{client}.key"}}) as pool:
        assert copy(pool, tmp_path / "a", f"{url}/b").size == 3
