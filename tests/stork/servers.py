"""The real servers of `tests/testbed`, and a proxy that does to connections what networks do.

    from tests.stork.servers import Fault, storage  # noqa: F401

    def test_it(storage, tmp_path):
        ftp = storage.store("ftp", proxied=True)   # an empty folder of its own, deleted afterwards
        ftp.put("a", b"...")                       # behind the back of the product and the proxy
        ftp.proxy.inject(Fault("cut", after=1000))
        ... ftp.url("a"), Pool(storage.site) ...   # commands find the same settings in the environment

Outside pytest: `with Storage(folder) as storage`, and give `storage.environment` to each process.
"""

import json
import os
import re
import shlex
import shutil
import socket
import struct
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import pytest

PROTOCOLS = ("file", "http", "webdav", "ftp", "sftp", "s3")  # "https" and "webdavs" are there too
TESTBEDS = Path(__file__).parents[1] / "testbed"
TESTBED = TESTBEDS / "storage"
# The stores of `tests/testbed/otherstores`: the scheme, and the variables that hold the URL and the folder.
OTHER_STORES = {
    "apache-http": ("http", "APACHE_URL", "APACHE_DIR"),
    "apache": ("webdav", "APACHE_URL", "APACHE_DIR"),
    "xrootd-dav": ("webdav", "XROOT_HTTP_URL", "XROOT_DIR"),
    "proftpd": ("ftp", "PROFTPD_URL", "PROFTPD_DIR"),
    "ftpes": ("ftpes", "FTPES_URL", "PROFTPD_DIR"),
    "ftps": ("ftps", "FTPS_URL", "PROFTPD_DIR"),
    "root": ("root", "XROOT_URL", "XROOT_DIR"),
    "minio": ("s3", "MINIO_URL", None),
}


class Fault(NamedTuple):
    """What befalls a connection once `after` bytes have passed in `direction`: "down", "up" or "any".

    cut: a reset.  close: a clean end for the receiver, while the sender notices nothing.  stall: silence.
    trickle: `rate` bytes a second.  damage: one byte is changed.  pause: silence until `is_over()`."""

    kind: str
    after: int = 0
    direction: str = "any"
    rate: float = 20
    lasts: float | None = None  # seconds until a stall or trickle ends in a cut, as by the server's timeout
    is_over: Callable[[], bool] | None = None


class FaultProxy:
    """Forwards a loopback port. `inject` arms one fault, which counts bytes over all connections.
    `plan`, if set, is called for each new connection and returns a Fault for that one alone, or None."""

    def __init__(self, port, is_ftp=False):
        self.plan = None
        self.bytes = {"up": 0, "down": 0}
        self.connections = self.faults = 0
        self._is_ftp = is_ftp
        self._target = port
        self._armed = _Fuse(None)
        self._lock = threading.Lock()
        self._links = set()
        # Bound by its number, a socket keeps the port while it does not listen. The probe holds it until then.
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
            self._listener = socket.create_server(("127.0.0.1", self.port))
        self.come_up()

    def inject(self, fault):
        self._armed = _Fuse(fault)

    def go_down(self):
        """As a server that has stopped: connections break, and new ones are refused until `come_up`."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.cut_all()

    def come_up(self):
        self._listener.listen(128)
        self._acceptor = _start(self._accept)

    def cut_all(self):
        for link in self._links.copy():
            link.cut()

    def close(self):
        self.go_down()
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self.connections += 1
                self._join(client, self._target, self._is_ftp)

    def _join(self, client, port, is_control):
        try:
            link = _Link(client, socket.create_connection(("127.0.0.1", port)))
        except OSError:
            client.close()
            return
        self._links.add(link)
        _start(self._carry, link, _Fuse(self.plan and self.plan()), is_control)

    def _carry(self, link, fuse, is_control):
        upward = _start(self._pump, link, link.client, link.server, "up", fuse, False)
        self._pump(link, link.server, link.client, "down", fuse, is_control)
        upward.join()
        self._links.discard(link)
        link.client.close()
        link.server.close()

    def _pump(self, link, source, sink, direction, fuse, is_control):
        try:
            while data := source.recv(1 << 18):
                data = re.sub(rb"(?<=\(\|\|\|)\d+(?=\|\))", self._data_port, data) if is_control else data
                with self._lock:
                    fault, good = self._armed.burn(direction, data) or fuse.burn(direction, data) or (None, 0)
                    self.faults += bool(fault)
                if fault:
                    self._send(sink, data[:good], direction)
                    data = self._strike(fault, link, source, sink, data[good:])
                while link.rate and data and not link.is_cut.wait(0.05):
                    step = max(1, int(link.rate * 0.05))
                    self._send(sink, data[:step], direction)
                    data = data[step:]
                if link.is_stalled or link.is_cut.is_set():
                    link.is_cut.wait()
                    return
                self._send(sink, data, direction)
            if not link.is_cut.is_set():
                sink.shutdown(socket.SHUT_WR)
        except OSError:
            link.cut()

    def _send(self, sink, data, direction):
        with self._lock:
            self.bytes[direction] += len(data)
        if data:
            sink.sendall(data)

    def _strike(self, fault, link, source, sink, data):
        if fault.kind == "damage":
            return bytes([data[0] ^ 1]) + data[1:]
        if fault.kind == "close":
            sink.shutdown(socket.SHUT_WR)
            while source.recv(1 << 18):
                pass
            return b""
        while fault.kind == "pause" and not (fault.is_over() or link.is_cut.wait(0.01)):
            pass
        if fault.kind == "cut":
            link.cut()
        if fault.lasts:
            _start(lambda: link.is_cut.wait(fault.lasts) or link.cut())
        link.is_stalled = fault.kind == "stall"
        link.rate = fault.rate if fault.kind == "trickle" else 0
        return data

    def _data_port(self, found):
        """FTP's data goes through us too: the port in a reply to EPSV becomes one of ours."""
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(60)

        def accept_once():
            with listener, suppress(OSError):
                self._join(listener.accept()[0], int(found[0]), False)

        port = listener.getsockname()[1]
        _start(accept_once)
        return b"%d" % port


class _Fuse:
    def __init__(self, fault):
        self._fault = fault
        self._left = fault.after if fault else 0

    def burn(self, direction, data):
        """The fault and the number of good bytes before it, if it falls within `data`."""
        if not self._fault or self._fault.direction not in (direction, "any"):
            return None
        if self._left >= len(data):
            self._left -= len(data)
            return None
        fault, self._fault = self._fault, None
        return fault, self._left


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.is_cut = threading.Event()
        self.is_stalled = False
        self.rate = 0
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self):
        self.is_cut.set()
        for end in (self.client, self.server):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)


def _start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


class FolderStore:
    """A folder that a server serves. `url` is the way for the product; all else goes straight to the disk."""

    proxy = None

    def __init__(self, protocol, base, folder):
        self.protocol, self.base, self.folder = protocol, base, folder
        self._make(folder)

    def url(self, name=""):
        return f"{self.base}/{name if self.protocol in ('file', 'root') else quote(name, safe='/*')}"

    def put(self, name, content):
        """A file that is replaced gets a later time, as it would if the test were not so quick. A large new one on
        the web gets an earlier one, since a download in the second of its file's time is not resumed or split."""
        path = self.folder / name
        self._make(path.parent)
        earlier = path.stat().st_mtime if path.exists() else 0
        path.write_bytes(content)
        path.chmod(0o666)
        if earlier > time.time() - 2:
            os.utime(path, (earlier + 2, earlier + 2))
        elif not earlier and len(content) >= 1 << 20 and self.protocol not in ("file", "ftp", "ftps", "sftp"):
            os.utime(path, (time.time() - 3,) * 2)

    def get(self, name):
        """None if there is no such file."""
        with suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()

    def names(self):
        """Every file below, partial ones too."""
        walk = os.walk(self.folder)
        return sorted(
            str(Path(top, name).relative_to(self.folder)) for top, _, files in walk for name in files
        )

    def delete(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def _make(self, folder):
        if not folder.exists():
            self._make(folder.parent)
            folder.mkdir()
            folder.chmod(0o777)  # the servers run as another user


class BucketStore:
    """The same for a prefix in a bucket, by botocore's client."""

    protocol = "s3"
    proxy = None

    def __init__(self, client, bucket, prefix, login=""):
        self.client, self.bucket, self.prefix = client, bucket, f"{prefix}/"
        self.base = f"s3://{login}{bucket}/{prefix}"

    def url(self, name=""):
        return f"{self.base}/{name}"

    def put(self, name, content):
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=content)

    def get(self, name):
        with suppress(self.client.exceptions.NoSuchKey):
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def names(self):
        """An unfinished multipart upload shows as `NAME.upload`."""
        keys = self._keys() + [f"{upload['Key']}.upload" for upload in self._uploads()]
        return sorted(key.removeprefix(self.prefix) for key in keys if not key.endswith("/"))

    def delete(self):
        for upload in self._uploads():
            self.client.abort_multipart_upload(
                Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
            )
        keys = [{"Key": key} for key in self._keys()]
        for start in range(0, len(keys), 1000):
            self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": keys[start : start + 1000]})

    def _keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def _uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [upload for upload in uploads if upload["Key"].startswith(self.prefix)]


class BlobStore:
    """The same for a prefix in a container of Azurite's, by Azure's own client."""

    protocol = "az"
    proxy = None

    def __init__(self, connection_string, prefix):
        from azure.core.exceptions import ResourceExistsError
        from azure.storage.blob import ContainerClient

        self.client = ContainerClient.from_connection_string(connection_string, "test")
        self.prefix, self.base = f"{prefix}/", f"az://test/{prefix}"
        with suppress(ResourceExistsError):
            self.client.create_container()

    def url(self, name=""):
        return f"{self.base}/{name}"

    def put(self, name, content):
        self.client.upload_blob(self.prefix + name, content, overwrite=True)

    def get(self, name):
        blob = self.client.get_blob_client(self.prefix + name)
        return blob.download_blob().readall() if blob.exists() else None

    def names(self):
        return sorted(one.name.removeprefix(self.prefix) for one in self.client.list_blobs(self.prefix))

    def delete(self):
        for name in self.names():
            self.client.delete_blob(self.prefix + name)


@cache
def bed():
    """What `tests/testbed/storage env` prints, or None if its servers do not run or are not ours to use."""
    values = _running("storage", "HTTP_URL")
    return values if values and os.access(values["SSH_KEY"], os.R_OK) else None


@cache
def other_bed():
    """The same for `tests/testbed/otherstores`."""
    return _running("otherstores", "APACHE_URL")


def _running(name, url_variable):
    printed = subprocess.run(["bash", TESTBEDS / name, "env"], capture_output=True, text=True).stdout
    values = dict(word.split("=", 1) for word in shlex.split(printed) if "=" in word)
    with suppress(OSError, KeyError):
        socket.create_connection(("127.0.0.1", urlsplit(values[url_variable]).port)).close()
        return values
    return None


@cache
def _s3_client(endpoint, access_key, secret_key):
    import botocore.session
    from botocore.config import Config

    return botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=access_key,
        aws_secret_access_key=secret_key,
        config=Config(signature_version="s3v4", request_checksum_calculation="when_required", proxies={}),
    )


class Storage(ExitStack):
    """Makes stores, and holds the settings that reach them: as `site`, and in the file `DAGMAN_SETTINGS`."""

    def __init__(self, folder):
        super().__init__()
        self.bed = values = bed()
        self._folder = Path(folder)
        self._s3_proxy = self._minio_proxy = None
        ssh_config = self._folder / "ssh_config"
        known_as = f"[127.0.0.1]:{urlsplit(values['SFTP_URL']).port}"  # whichever port leads to it
        ssh_config.write_text(
            Path(values["SSH_CONFIG_FILE"]).read_text() + f"Host 127.0.0.1\nHostKeyAlias {known_as}\n"
            f"IdentityFile {values['SSH_KEY']}\nIdentitiesOnly yes\nUserKnownHostsFile {values['SSH_KNOWN_HOSTS']}\n"
        )
        self.other_bed = other_bed()
        authorities = [values["HTTPS_CA"], *([self.other_bed["OTHER_CA"]] if self.other_bed else [])]
        (self._folder / "authorities.pem").write_text("".join(Path(one).read_text() for one in authorities))
        self.site = {
            "ssh": {"config_file": str(ssh_config)},
            "http": {"ca_file": str(self._folder / "authorities.pem")},
            "s3": {"endpoint_url": values["AWS_ENDPOINT_URL"]},
        }
        if self.other_bed:
            self.site["s3"]["other"] = {"endpoint_url": self.other_bed["MINIO_ENDPOINT_URL"]}
        self.environment = {name: value for name, value in values.items() if name.startswith("AWS_")}
        self.environment["DAGMAN_SETTINGS"] = str(self._folder / "dagman.toml")
        self.configure()

    def configure(self, **tables):
        """Add settings, such as `stork={"stall_timeout": 1}`."""
        for name, table in tables.items():
            self.site.setdefault(name, {}).update(table)
        Path(self.environment["DAGMAN_SETTINGS"]).write_text("".join(_toml_lines(self.site)))

    def store(self, protocol, proxied=False):
        """`protocol` is one of PROTOCOLS or OTHER_STORES, or "azure". The store has a proxy of its own in `.proxy`,
        if `proxied`; the stores of one S3 server share theirs."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        if protocol == "file":
            store = FolderStore(protocol, str(self._folder / name), self._folder / name)
        elif protocol == "azure":
            store = self._blob_store(name, proxied)
        elif protocol in OTHER_STORES:
            store = self._other_store(protocol, name, proxied)
        elif protocol == "s3":
            keys = self.bed["AWS_ACCESS_KEY_ID"], self.bed["AWS_SECRET_ACCESS_KEY"]
            client = _s3_client(self.bed["AWS_ENDPOINT_URL"], *keys)
            store = BucketStore(client, self.bed["S3_URL"].removeprefix("s3://"), name)
            if proxied and not self._s3_proxy:
                self._s3_proxy, endpoint = self._proxy(self.bed["AWS_ENDPOINT_URL"])
                self.configure(s3={"endpoint_url": endpoint})
            store.proxy = self._s3_proxy
        else:
            base, folder = self._served(protocol)
            proxy, base = self._proxy(base) if proxied else (None, base)
            store = FolderStore(protocol, f"{base}/{name}", Path(folder, name))
            store.proxy = proxy
        store.kind = protocol
        self.callback(store.delete)
        return store

    def _blob_store(self, name, proxied):
        pytest.importorskip("adlfs")
        if not (values := _running("azurite", "AZURITE_URL")):
            pytest.skip("no emulator of Azure: start it with `tests/testbed/azurite start`")
        login = f"AccountName={values['AZURITE_ACCOUNT']};AccountKey={values['AZURITE_KEY']};BlobEndpoint="
        store = BlobStore(login + values["AZURITE_URL"], name)
        store.proxy, endpoint = (
            self._proxy(values["AZURITE_URL"]) if proxied else (None, values["AZURITE_URL"])
        )
        # With no credentials of its own, adlfs would go looking for some.
        self.configure(fsspec={"az": {"connection_string": login + endpoint}})
        return store

    def _other_store(self, kind, name, proxied):
        if kind == "root":
            pytest.importorskip("fsspec_xrootd")
        if not (values := self.other_bed):
            pytest.skip("no second set of servers: start them with `sudo tests/testbed/otherstores start`")
        scheme, url_variable, folder_variable = OTHER_STORES[kind]
        if kind == "minio":
            endpoint, *keys = (values[one] for one in ("MINIO_ENDPOINT_URL", "OTHER_USER", "OTHER_PASSWORD"))
            store = BucketStore(_s3_client(endpoint, *keys), "other", name, "{}:{}@".format(*keys))
            if proxied and not self._minio_proxy:
                self._minio_proxy, endpoint = self._proxy(endpoint)
                self.configure(s3={"other": {"endpoint_url": endpoint}})
            store.proxy = self._minio_proxy
            return store
        base = f"{scheme}://{values[url_variable].partition('://')[2]}"
        proxy, base = self._proxy(base) if proxied else (None, base)
        store = FolderStore(scheme, f"{base}/{name}", Path(values[folder_variable], name))
        store.proxy = proxy
        return store

    def _served(self, protocol):
        values = self.bed
        if protocol in ("ftp", "sftp"):
            return values[f"{protocol.upper()}_URL"], values[f"{protocol.upper()}_DIR"]
        address = urlsplit(values["HTTPS_URL" if protocol.endswith("s") else "HTTP_URL"]).netloc
        return f"{protocol}://{values['STORAGE_USER']}:{values['STORAGE_PASSWORD']}@{address}", values[
            "HTTP_DIR"
        ]

    def _proxy(self, url):
        port = urlsplit(url).port
        proxy = FaultProxy(port, is_ftp=url.startswith("ftp:"))
        self.callback(proxy.close)
        return proxy, url.replace(f"127.0.0.1:{port}", f"127.0.0.1:{proxy.port}")


def _toml_lines(table, prefix=""):
    for key, value in table.items():
        name = prefix + (key if re.fullmatch(r"[\w-]+", key) else json.dumps(key))
        if isinstance(value, dict):
            yield from _toml_lines(value, f"{name}.")
        else:
            yield f"{name} = {json.dumps(value)}\n"


@pytest.fixture
def storage(tmp_path_factory, monkeypatch):
    if not bed():
        pytest.skip("no storage servers for this user: start them with `sudo tests/testbed/storage start`")
    with Storage(tmp_path_factory.mktemp("storage")) as made:
        for name, value in made.environment.items():
            monkeypatch.setenv(name, value)
        yield made
