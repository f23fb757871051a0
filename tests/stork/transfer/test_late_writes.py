"""What a cut upload leaves on a server after the attempt has been given up."""

import pytest

from stork.protocols.ftp.driver import _PROBE_TAG
from stork.protocols.local import _LocalUpload
from stork.protocols.renaming import partial_of
from stork.urls import Url
from tests.stork.transfer.copying import MIB, Transfer, content
from tests.stork.transfer.scripted import FtpServer


def test_a_partial_file_that_grows_while_it_is_read_back_is_resumed(bare_pool, tmp_path, monkeypatch):
    data = content(5 * MIB)
    (tmp_path / "a").write_bytes(data)
    transfer = Transfer(bare_pool, tmp_path / "a", tmp_path / "b")
    transfer.stop_at(2 * MIB)
    monkeypatch.setattr(_LocalUpload, "held", lambda _: 1000)
    transfer.run()
    assert (tmp_path / "b").read_bytes() == data


@pytest.mark.parametrize("ending", ["run", "discard"])
def test_the_probe_for_a_full_ftp_server_goes_with_the_partial_file(bare_pool, serve, tmp_path, ending):
    (tmp_path / "a").touch()
    server = serve(
        FtpServer(SIZE="213 0", STOR=("226 Done", b""), DELE="250 Gone", RNFR="350 Go on", RNTO="250 Done")
    )
    getattr(Transfer(bare_pool, tmp_path / "a", f"{server.url}/a"), ending)()
    probe = partial_of(partial_of(Url.parse(f"{server.url}/a"), "test"), _PROBE_TAG)
    assert f"DELE {probe.path}" in server.requests
