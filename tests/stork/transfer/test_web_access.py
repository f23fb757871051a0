"""Reaching a web server as the user's own curl does, and who gets which secret."""

import base64
import os
import socket
import ssl
import subprocess

import pytest

from dagman.common.problems import InvalidInput
from dagman.common.transfer_errors import HostDown, PermanentError
from stork.protocols.settings import check_tables
from stork.transfer.driver_cache import DriverCache
from stork.urls import Url
from tests.stork.transfer.copying import MIB, content, copy
from tests.stork.transfer.scripted import Server, WebServer, reply


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("BEARER_", "CURL_", "NETRC", "X509_")):
            monkeypatch.delenv(name)


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def test_a_redirect_carries_cookies_back_and_no_login_away(bare_pool, serve, target):
    def answer(request):
        if request.headers["cookie"] == "pass=1":
            return reply(200, b"data")
        return reply(
            302, location=other.url.replace("127.0.0.1", "localhost") + "/login", set_cookie="pass=1; Path=/"
        )

    home = serve(WebServer(answer))
    other = serve(WebServer(lambda _: reply(303, location=f"{home.url}/b")))
    copy(bare_pool, home.url.replace("//", "//ana:p%40ss@") + "/a", target)
    assert target.read_bytes() == b"data"
    assert [request.headers["authorization"] for request in home.requests] == [basic("ana", "p@ss")] * 2
    assert not {"authorization", "cookie"} & {name.lower() for name in other.requests[0].headers}


def test_netrc_gives_the_password(pool, here, storage, isolated_home):
    store = storage.store("webdav")
    url = Url.parse(store.url("a"))
    here.put("a", b"x")
    (isolated_home / ".netrc").write_text(
        f"machine 127.0.0.1\r\n login {url.user}\r\n password {url.password}\r\n"
    )
    copy(pool, here.url("a"), url._replace(login="").text)
    assert store.get("a") == b"x"


def test_a_token_file_is_read_afresh_and_only_for_its_host(serve, target, tmp_path):
    other = serve(WebServer(lambda _: reply(200, b"x")))
    home = serve(WebServer(lambda _: reply(307, location=f"{other.url}/a")))
    with DriverCache({"http": {"token_files": {f"127.0.0.1:{home.port}": str(tmp_path / "token")}}}) as pool:
        for token in ("one", "two"):
            (tmp_path / "token").write_text(f"\ufeff{token}\r\n")
            copy(pool, f"{home.url}/a", target)
    assert [request.headers["authorization"] for request in home.requests] == ["Bearer one", "Bearer two"]
    assert [request.headers["authorization"] for request in other.requests] == [None, None]


def test_certificates_are_checked(bare_pool, serve, target, certificate, monkeypatch):
    url = f"{serve(WebServer(lambda _: reply(200, b'x'), certificate[1])).url}/a"
    with pytest.raises(PermanentError, match=r"bad certificate: self.signed"):
        copy(bare_pool, url, target)
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0])
    with pytest.raises(PermanentError, match=r"bad certificate: .*localhost"):
        copy(bare_pool, url.replace("127.0.0.1", "localhost"), target)
    assert copy(bare_pool, url, target).size == 1


def asking_for(authorization, challenge="Basic realm=x"):
    def answer(request):
        is_known = request.headers["authorization"] == authorization
        return reply(200, b"data") if is_known else reply(401, www_authenticate=challenge)

    return answer


@pytest.mark.parametrize(
    "text",
    [
        "machine tool.invalid\n login a\n password b\n method interactive\nmachine 127.0.0.1 login me password p#w",
        "\ufeffmachine 127.0.0.1\r\nlogin me\r\npassword p#w\r\n",
        '# mine\nmachine 127.0.0.1 password "p#w" login me\ndefault login other password x\n',
        "macdef init\nbinary\n\nmachine 127.0.0.1 login me account a password p#w\n",
    ],
)
def test_netrc_as_people_write_it(serve, target, isolated_home, text):
    (isolated_home / ".netrc").write_text(text)
    server = serve(WebServer(asking_for(basic("me", "p#w"))))
    for login in ("", "me@"):
        with DriverCache() as pool:
            assert copy(pool, server.url.replace("//", f"//{login}") + "/a", target).size == 4


def test_the_default_of_netrc_goes_to_no_web_server(bare_pool, serve, target, isolated_home):
    (isolated_home / ".netrc").write_text(
        "# machine 127.0.0.1\nmachine 127.0.0.10 login a\ndefault login me password pw\n"
    )
    server = serve(WebServer(asking_for(basic("me", "pw"))))
    with pytest.raises(PermanentError, match="login refused"):
        copy(bare_pool, f"{server.url}/a", target)
    assert {request.headers["authorization"] for request in server.requests} == {None}


def test_a_broken_netrc_is_named_but_not_quoted(bare_pool, serve, target, isolated_home):
    (isolated_home / ".netrc").write_text('machine 127.0.0.1 login me password "s3cr3t\n')
    with pytest.raises(PermanentError, match="netrc error") as caught:
        copy(bare_pool, f"{serve(WebServer(lambda _: reply())).url}/a", target)
    assert "s3cr3t" not in str(caught.value)


def test_no_password_follows_a_redirect_out_of_tls(serve, target, certificate, isolated_home):
    (isolated_home / ".netrc").write_text("machine 127.0.0.1 login me password pw")
    plain = serve(WebServer(lambda _: reply(200, b"x")))
    secure = serve(WebServer(lambda _: reply(302, location=f"{plain.url}/a"), certificate[1]))
    with DriverCache({"http": {"ca_file": certificate[0]}}) as pool:
        copy(pool, f"{secure.url}/a", target)
    assert [one.requests[0].headers["authorization"] for one in (secure, plain)] == [basic("me", "pw"), None]


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_a_server_that_wants_a_digest_login(pool, here, storage, size):
    store = storage.store("apache")
    url = store.url("a").replace("/test-", "/digest/test-")
    storage.callback(subprocess.run, ["rm", "-rf", store.folder.parent / "digest" / store.folder.name])
    here.put("a", content(size))
    copy(pool, here.url("a"), url)
    copy(pool, url, here.url("b"))
    assert here.get("b") == content(size)


@pytest.mark.parametrize("variable", ["BEARER_TOKEN", "BEARER_TOKEN_FILE"])
def test_the_environments_token_goes_only_to_the_hosts_named_for_it(
    serve, target, tmp_path, certificate, monkeypatch, variable
):
    (tmp_path / "token").write_text("t")
    monkeypatch.setenv(variable, "t" if variable == "BEARER_TOKEN" else str(tmp_path / "token"))
    answer = asking_for("Bearer t", challenge="Bearer")
    secure, plain = serve(WebServer(answer, certificate[1])), serve(WebServer(answer))
    with DriverCache({"http": {"ca_file": certificate[0]}}) as pool:
        for scheme in ("https", "webdavs"):
            with pytest.raises(PermanentError, match=r'set token_hosts = \["127.0.0.1"\]'):
                copy(pool, f"{scheme}://127.0.0.1:{secure.port}/a", target)
    with DriverCache({"http": {"ca_file": certificate[0], "token_hosts": ["127.0.0.1"]}}) as pool:
        with pytest.raises(PermanentError, match="login refused"):
            copy(pool, f"{plain.url}/a", target)
        assert not any(request.headers["authorization"] for request in secure.requests + plain.requests)
        assert copy(pool, f"{secure.url}/a", target).size == 4


@pytest.mark.parametrize("place", ["settings", "curlrc", "locked", "p12", "grid"])
def test_a_client_certificate(serve, target, tmp_path, certificate, isolated_home, monkeypatch, place):
    path = certificate[0]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    context.load_verify_locations(path)
    context.verify_mode = ssl.CERT_REQUIRED

    class Strict(WebServer):
        def finish_request(self, connection, address):
            with connection.dup() as kept:  # or a reset could overtake the refusal
                super().finish_request(connection, address)
                kept.shutdown(socket.SHUT_WR)
                while kept.recv(MIB):
                    pass

        def handle_error(self, *_):
            pass

    url = f"{serve(Strict(lambda _: reply(200, b'x'), context)).url}/a"
    with (
        DriverCache({"http": {"ca_file": path}}) as pool,
        pytest.raises(PermanentError, match="Set cert_file"),
    ):
        copy(pool, url, target)
    locked = tmp_path / f"my key.{place}"
    tool = ["pkcs12", "-export"] if place == "p12" else ["pkey", "-aes128"]
    subprocess.run(["openssl", *tool, "-in", path, "-out", locked, "-passout", "pass:pw"], check=True)
    lines = {
        "curlrc": f"--cert {path}",
        "locked": f'cert = "{path}"\r\nkey: "{locked}"\r\npass=pw',
        "p12": f'-E "{locked}:pw"',
    }
    (isolated_home / ".curlrc").write_text(f"# mine\nsilent\ncacert = {path}\n{lines.get(place, '')}")
    monkeypatch.setenv("X509_USER_PROXY", path if place == "grid" else "/nowhere")
    with DriverCache({"http": {"cert_file": path}} if place == "settings" else {}) as pool:
        assert copy(pool, url, target).size == 1


@pytest.mark.parametrize("variable", ["CURL_CA_BUNDLE", "SSL_CERT_DIR", "X509_CERT_DIR"])
def test_authorities_from_the_environment(
    bare_pool, serve, target, tmp_path, certificate, monkeypatch, variable
):
    (tmp_path / "ca.pem").symlink_to(certificate[0])
    subprocess.run(["openssl", "rehash", tmp_path], check=True, capture_output=True)
    monkeypatch.setenv(variable, str(tmp_path if variable.endswith("DIR") else certificate[0]))
    assert (
        copy(bare_pool, f"{serve(WebServer(lambda _: reply(200, b'x'), certificate[1])).url}/a", target).size
        == 1
    )


def test_curlrc_turns_off_no_check_and_hands_out_no_secret(
    bare_pool, serve, target, certificate, isolated_home
):
    (isolated_home / ".curlrc").write_text(
        'insecure\nuser = me:pw\nheader = "Authorization: x"\ncookie = a=b'
    )
    with pytest.raises(PermanentError, match="bad certificate"):
        copy(bare_pool, f"{serve(WebServer(lambda _: reply(), certificate[1])).url}/a", target)
    server = serve(WebServer(lambda _: reply()))
    copy(bare_pool, f"{server.url}/a", target)
    assert (server.requests[0].headers["authorization"], server.requests[0].headers["cookie"]) == (None, None)


def test_the_cookie_file_of_curlrc(bare_pool, serve, target, isolated_home):
    (isolated_home / "jar").write_text(
        "127.0.0.1\tFALSE\t/\tFALSE\t0\tpass\t1\nother.invalid\tFALSE\t/\tFALSE\t0\tb\t2\n"
    )
    (isolated_home / ".curlrc").write_text("-b ~/jar")
    server = serve(WebServer(lambda _: reply()))
    copy(bare_pool, f"{server.url}/a", target)
    assert server.requests[0].headers["cookie"] == "pass=1"


@pytest.mark.parametrize(
    "names", [("http_proxy", "https_proxy"), ("HTTP_PROXY", "HTTPS_PROXY"), ("all_proxy",)]
)
def test_a_proxy_from_the_environment_is_used(bare_pool, serve, target, monkeypatch, names):
    proxy = serve(WebServer(lambda request: reply(502 if request.method == "CONNECT" else 200, b"x")))
    for name in names:
        monkeypatch.setenv(name, proxy.url.replace("//", "//ana:pw@"))
    # libcurl takes these names for the loopback address, so nothing leaves even if the proxy is passed over.
    copy(bare_pool, f"http://files.localhost:{proxy.port}/a", target)
    with pytest.raises(HostDown, match="the proxy"):
        copy(bare_pool, f"https://files.localhost:{proxy.port}/a", target)
    assert [request[:2] for request in proxy.requests] == [
        ("GET", f"http://files.localhost:{proxy.port}/a"),
        ("CONNECT", f"files.localhost:{proxy.port}"),
    ]
    assert {request.headers["proxy-authorization"] for request in proxy.requests} == {basic("ana", "pw")}
    monkeypatch.setenv("no_proxy", "direct.localhost")
    for host in ("direct.localhost", "127.0.0.1"):
        copy(bare_pool, f"http://{host}:{proxy.port}/a", target)
        assert proxy.requests[-1].target == "/a"


def test_a_socks_proxy_from_curlrc(bare_pool, serve, target, isolated_home):
    class Socks(Server):
        def talk(self, connection):
            for answer in (b"\5\0", b"\5\0\0\1" + bytes(6), reply(200, b"x")):
                self.requests.append(connection.recv(1000))
                connection.sendall(answer)

    proxy = serve(Socks())
    (isolated_home / ".curlrc").write_text(f"socks5-hostname 127.0.0.1:{proxy.port}")
    assert copy(bare_pool, f"http://files.localhost:{proxy.port}/a", target).size == 1
    assert b"files.localhost" in proxy.requests[1]


def test_a_mistyped_proxy_shows_no_password(bare_pool, serve, target, monkeypatch):
    monkeypatch.setenv("http_proxy", "htp://ana:s3/cr3t@127.0.0.1:1")
    with pytest.raises(HostDown) as caught:
        copy(bare_pool, f"http://files.localhost:{serve(WebServer(lambda _: reply())).port}/a", target)
    assert "s3" not in str(caught.value)


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ({"http": {"ca_fil": "x"}}, 'Did you mean "ca_file"'),
        ({"http": {"token_hosts": ["https://a/"]}}, "Give a list"),
        ({"s3": {"requester_pays": "yes"}}, "true or false"),
        ({"s3": {"sky": {"regoin": "x"}}}, r"\[s3.sky\]"),
        ({"s3": 1}, "must be a table"),
        ({"fsspec": {"project": "x"}}, "a table"),
    ],
)
def test_settings_can_be_checked_before_any_transfer(site, said):
    with pytest.raises(InvalidInput, match=said):
        check_tables(site)
