"""Files that are sent to SSH hosts, and the choice of the host that has them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from dagman._backends.worker.files import file_stream
from dagman.backend import Started
from dagman.job import Transfer
from tests.backends.ssh.conftest import drive, new_server, short_pauses, unshared  # noqa: F401
from tests.campaign.shared_url import damage


def test_a_later_run_goes_to_the_host_that_has_its_file(drive, unshared, tmp_path, monkeypatch):  # noqa: F811
    sent, send = [], file_stream.send
    monkeypatch.setattr(file_stream, "send", lambda *words, **more: sent.append(send(*words, **more)))
    server, folder = unshared[0], Path(tempfile.mkdtemp(dir=unshared[1]))
    hosts = {name: {"cache": str(tmp_path / name), "cpus": 3} for name in ("node1", "node2")}
    (folder / "big").write_bytes(os.urandom(1 << 20))

    def run(count, **fields):
        """Of a new run: the hosts of its jobs, and the MiB that were sent."""
        sent.clear()
        own = Path(tempfile.mkdtemp(dir=folder))
        driver = drive(server, hosts, folder=own)
        script = f"[ $(cksum <big | cut -d' ' -f1) = {crc} ] && echo spoilt >big"
        transfer = Transfer(inputs=(str(folder / "big"),), outputs=())
        launches = [driver.launch(script, transfer=transfer, **fields) for _ in range(count)]
        driver.submit(*launches)
        assert [driver.last(launch).code for launch in launches] == [0] * count
        return {driver.wait_for(launch, Started).host for launch in launches}, sum(sent) >> 20

    crc = subprocess.check_output(["cksum", folder / "big"], text=True).split()[0]
    assert run(3, attributes={"Requirements": 'Machine == "node2"'}) == ({"node2"}, 1)
    assert run(2) == ({"node2"}, 0)
    damage(*tmp_path.glob("node2/*/v1/*"))
    assert run(1) == ({"node2"}, 1)

    (tmp_path / "dagman.toml").write_text(
        server.settings(**{name: f'cache = "{tmp_path / name}"' for name in hosts})
    )
    shown = json.loads(subprocess.check_output(["dag", "cache", "--backend", "ssh", "--json"], cwd=tmp_path))
    held = {each["host"]: [entry["source"] for entry in each["entries"]] for each in shown["caches"]}
    assert held == {"node1": [], "node2": [str(folder / "big")]}
