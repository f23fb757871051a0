"""Many jobs name one URL and then write to their copy. The server counts its downloads.

    python -m tests.campaign.shared_url --backend local --jobs 200 --megabytes 500

Further runs follow, after the file has changed and after every cache's entry has been damaged. `ssh` is two hosts that
share this machine's folders, and `ssh-unshared` two that do not. Slurm is the test bed.
"""

import argparse
import os
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.backends.slurm.clusters import Cluster
from tests.backends.ssh.servers import Server

BACKENDS = ("local", "slurm", "ssh", "ssh-unshared")
ROUNDS = ("first", "changed", "damaged")
JOB = """#!/bin/sh
PATH=/usr/bin:/bin
cksum <data >"$1"
sed -n 's/^Machine = //p' "$_CONDOR_MACHINE_AD" >>"$1"
echo spoilt | dd of=data conv=notrunc 2>/dev/null
"""


class Counting(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        self.server.requests.append(self.command)
        return super().send_head()


@contextmanager
def serving(folder, handler=Counting):
    """The server has its `url`, and the methods of its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as web:
        web.requests, web.url = [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield web
        finally:
            web.shutdown()


def publish(path, megabytes, days_ago):
    with open(path, "wb") as file:
        file.writelines(os.urandom(1_000_000) for _ in range(megabytes))
    os.utime(path, (time.time() - days_ago * 86400,) * 2)


def damage(entry):
    with open(entry, "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"bit rot")


def campaign(top, backend, jobs, megabytes, later_jobs=2, rounds=ROUNDS):
    """For each round: the downloads, all requests, and the hosts that ran jobs. A wrong result fails an assertion."""
    work, served, found = top / "work", top / "served", {}
    for folder in (work, served):
        folder.mkdir()
    (work / "job.sh").write_text(JOB)
    with ExitStack() as stack:
        web = stack.enter_context(serving(served))
        (work / "dagman.toml").write_text(_settings(top, backend, stack))
        environment = {**os.environ, "SLURM_CONF": Cluster().config} if backend == "slurm" else None
        for number, name in enumerate(rounds):
            if name == "damaged":
                for entry in top.glob("caches/*/*/v1/*"):
                    damage(entry)
            else:
                publish(served / "data", megabytes, days_ago=9 - number)
            count = later_jobs if number else jobs
            (work / f"{name}.sub").write_text(
                f"executable = job.sh\narguments = $(JOB)\ntransfer_input_files = {web.url}/data\n"
                "transfer_output_files = $(JOB)\nqueue\n"
            )
            (work / f"{name}.dag").write_text("".join(f"JOB {name}-{n} {name}.sub\n" for n in range(count)))
            web.requests.clear()
            command = ["dag", "submit", "--backend", backend.partition("-")[0], f"{name}.dag"]
            ended = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stderr
            results = [path.read_text().splitlines() for path in work.glob(f"{name}-*")]
            with open(served / "data") as data:
                right = subprocess.check_output(["cksum"], stdin=data, text=True).strip()
            assert [result[0] for result in results] == [right] * count
            hosts = len({result[1] for result in results})
            found[name] = {
                "downloads": web.requests.count("GET"),
                "requests": len(web.requests),
                "hosts": hosts,
            }
    return found


def _settings(top, backend, stack):
    def cache(host):
        return f'cache = "{top}/caches/{host}"\n'

    text = f"[local]\ncpus = 4\n{cache('here')}[slurm]\npoll_interval = 0.5\n{cache('node')}"
    if not backend.startswith("ssh"):
        return text
    server = Server(top / "sshd", hidden=top / "work" if backend == "ssh-unshared" else None).start()
    stack.callback(server.stop)
    return text + server.settings(**{host: f"cpus = 2\n{cache(host)}" for host in ("node1", "node2")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=BACKENDS, default="local")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--megabytes", type=int, default=500)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_STATE_HOME"] = temporary  # these runs do not belong in the user's history
        for name, counts in campaign(Path(temporary), asked.backend, asked.jobs, asked.megabytes, 8).items():
            print(name, *(f"{key}={value}" for key, value in counts.items()))
