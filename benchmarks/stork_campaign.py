"""Move many files between real servers while everything that can break does, and see that none goes wrong.

    sudo .venv/bin/python -m benchmarks.stork_campaign [--files 2000] [--kills 60] [--seed 1] [--no-power-cuts]

It starts servers of its own, since it restarts them. Every connection passes a proxy that may cut, close, stall
or trickle it. Requests come in waves, and after each the scheduler is killed. Every second kill is a power cut
as well: the queue and the local destination lie on an ext4 image, which loses all that was not synced.
The seed fixes the files and the faults on offer; which transfer meets which fault depends on timing.
"""

import argparse
import hashlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from botocore.exceptions import BotoCoreError, ClientError

from stork import Queue
from tests.campaign.disk import Disk
from tests.stork.servers import PROTOCOLS, TESTBED, Fault, FolderStore, Storage
from tests.waiting import until

KIB, MIB = 2**10, 2**20
OLDER = b"an older file, which must stay whole until it is replaced"
SERVERS = {"nginx": ["http", "webdav"], "vsftpd": ["ftp"], "sshd": ["sftp"], "weed": ["s3"]}
# The clocks are quicker than by default, and so many faults call for more attempts.
SETTINGS = {
    "retry_delay": 0.02,
    "stall_timeout": 1.5,
    "trickle_timeout": 3,
    "trickle_size": "16 KB",
    "max_retry": 100,
}


class File(NamedTuple):
    name: str
    source: str
    destination: str
    size: int
    sha256: str
    replaces: bool


class Campaign:
    def __init__(self, storage, folder, seed, disk=None):
        self.disk = disk
        self.looking = threading.Lock()  # not while the disk is away
        self.chance = random.Random(seed)
        self.sources = {name: storage.store(name, proxied=True) for name in PROTOCOLS}
        self.destinations = {name: storage.store(name, proxied=True) for name in PROTOCOLS if name != "http"}
        if disk:
            folder = disk.folder
            self.destinations["file"] = FolderStore("file", str(folder / "files"), folder / "files")
        self.proxies = {store.proxy for store in self.stores() if store.proxy}
        self.queue = Queue(Path(folder, "queue"), SETTINGS)
        self.files = []
        self.wrong = []
        self.counts = Counter()
        self.is_over = threading.Event()

    def stores(self, protocols=PROTOCOLS):
        return [
            one for one in (*self.sources.values(), *self.destinations.values()) if one.protocol in protocols
        ]

    def run(self, files, kills, restart_server, longest_life=4.0, timeout=3600):
        """Raises AssertionError with all that went wrong, or returns what happened."""
        sizes = [files // kills + (number < files % kills) for number in range(kills)]
        waves = [self.prepare_wave(number, size) for number, size in enumerate(sizes)]
        if self.disk:
            self.disk.sync()  # the older files
        for proxy in self.proxies:
            proxy.plan = self.fault
        began = time.monotonic()
        with self.beside(self.watch), self.beside(self.restart_servers, restart_server, longest_life):
            ids = []
            for wave in waves:
                ids += self.queue.submit(wave)
                time.sleep(self.chance.uniform(0.02, longest_life))
                self.kill_scheduler()
                if self.disk and self.counts["kills"] % 2:
                    self.cut_power()
            until(lambda: self.counts["restarts"] or self.wrong, "a server has been restarted", timeout)
            statuses = self.queue.wait(ids, timeout=timeout)
        self.counts.update(
            seconds=round(time.monotonic() - began),
            files=len(self.files),
            mib=sum(file.size for file in self.files) // MIB,
            mib_moved=sum(status.bytes_moved for status in statuses) // MIB,
            attempts=sum(status.attempts for status in statuses),
            proxy_faults=sum(proxy.faults for proxy in self.proxies),
        )
        self.wrong += [f"request {status.id}: {status.error}" for status in statuses if not status.ok]
        self.check_the_end()
        assert not self.wrong, "\n".join(self.wrong)
        return self.counts

    def prepare_wave(self, number, count):
        """A fifth of its files go as one folder, and the others as requests of their own."""
        pick, ends = self.chance.choice, (list(self.sources), list(self.destinations))
        source, destination = map(pick, ends)
        for index in range(count // 5):
            self.prepare_file(f"folder{number}/{index}", source, destination)
        requests = [self.request(f"folder{number}/", source, destination)] if count >= 5 else []
        for index in range(count - count // 5):
            file = self.prepare_file(f"{number}-{index} é.dat", *map(pick, ends))
            checks = pick([{}, {"checksum": file.sha256}, {"verify_checksum": True}])
            requests.append(self.request(file.name, file.source, file.destination) | checks)
        return requests

    def request(self, name, source, destination):
        urls = {
            "src_url": self.sources[source].url(name),
            "dest_url": self.destinations[destination].url(name),
        }
        return {"dap_type": "transfer", **urls}

    def prepare_file(self, name, source, destination):
        ranges = [(0, 0), (1, 16 * KIB), (16 * KIB, MIB), (MIB, 6 * MIB), (17 * MIB, 40 * MIB)]
        content = self.chance.randbytes(
            self.chance.randint(*self.chance.choices(ranges, [2, 72, 20, 5, 1])[0])
        )
        replaces = self.chance.random() < 0.1
        self.sources[source].put(name, content)
        if replaces:
            self.destinations[destination].put(name, OLDER)
        self.files.append(File(name, source, destination, len(content), _sha256(content), replaces))
        return self.files[-1]

    def fault(self):
        kind = self.chance.choices([None, "cut", "close", "stall", "trickle"], [15, 4, 2, 2, 2])[0]
        # A server gives up on a dead connection too, only later. Until then vsftpd keeps the file locked.
        lasts = 2 * SETTINGS["trickle_timeout"]
        return kind and Fault(kind, after=int(2 ** self.chance.uniform(5, 24)), lasts=lasts)

    def kill_scheduler(self):
        summary = self.queue.summary()
        while not summary.scheduler:
            self.queue.wait(self.queue.delete(Path(self.queue.folder, "nothing")))
            summary = self.queue.summary()
        with suppress(ProcessLookupError):  # an idle one may have left by itself since
            os.kill(int(summary.scheduler.partition("@")[0]), signal.SIGKILL)
        self.counts.update(kills=1, kills_with_work_under_way=bool(summary.totals["unfinished"]))

    def cut_power(self):
        """What was done is never copied again, so the end shows whether it survived."""
        self.queue.close()
        # Another program's sync takes new names to the disk, but not their contents.
        with open(self.disk.folder / "other", "wb", buffering=0) as other:
            other.write(b"x")
            os.fsync(other.fileno())
        with self.looking:
            self.disk.cut_power()
            for file in self.files:
                if file.destination == "file" and self.destinations["file"].get(file.name) is not None:
                    self.look_at(file, is_final=False)
            self.counts["power_cuts"] += 1

    def restart_servers(self, restart_server, pause):
        for server in cycle(SERVERS):
            if self.is_over.wait(pause * 2):
                return
            restart_server(server, {store.proxy for store in self.stores(SERVERS[server])})
            self.counts["restarts"] += 1

    def watch(self):
        """Read whatever stands under a final name, each time that it changes."""
        seen = {}
        while not self.is_over.wait(0.05):
            for protocol, store in self.destinations.items():
                with self.looking, suppress(BotoCoreError, ClientError):  # its server is restarting
                    versions = _versions(store)
                    for file in self.files:
                        if file.destination == protocol and seen.get(file) != versions.get(file.name):
                            self.look_at(file, is_final=False)
                            seen[file] = versions.get(file.name)

    def look_at(self, file, is_final):
        content = self.destinations[file.destination].get(file.name)
        self.counts["looks"] += 1
        if content is None:
            # A cut may take back the name of a new file that was not yet reported done.
            if self.counts["power_cuts"] and file.destination == "file" and not (is_final or file.replaces):
                return
            self.wrong.append(f"{file} is missing")
        elif _sha256(content) != file.sha256 and (is_final or content != OLDER):
            self.wrong.append(f"{file} has {len(content)} wrong bytes")

    def check_the_end(self):
        for file in self.files:
            self.look_at(file, is_final=True)
        for protocol, store in self.destinations.items():
            left = set(store.names()) - {file.name for file in self.files}
            # A STOR that was held up on its way can reach the server after its attempt was given up and redone.
            late = {
                name
                for name in left
                if protocol == "ftp" and name.endswith(".partial") and store.get(name) == b""
            }
            self.counts["empty_ftp_leftovers"] += len(late)
            self.wrong += [f"{name} is left on {protocol}" for name in left - late]
        self.wrong += Path(self.queue.folder, "scheduler.log").read_text().splitlines()

    @contextmanager
    def beside(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except Exception as error:
                self.wrong.append(f"the campaign's own {work.__name__} failed: {error!r}")

        thread = threading.Thread(target=guarded)
        thread.start()
        try:
            yield
        finally:
            self.is_over.set()
            thread.join()


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _versions(store):
    if store.protocol == "s3":
        pages = store.client.get_paginator("list_objects_v2").paginate(
            Bucket=store.bucket, Prefix=store.prefix
        )
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        return {entry["Key"].removeprefix(store.prefix): (entry["ETag"], entry["Size"]) for entry in entries}
    versions = {}
    for name in store.names():
        with suppress(FileNotFoundError):
            found = (store.folder / name).stat()
            versions[name] = (found.st_ino, found.st_size, found.st_mtime_ns)
    return versions


def _restart_for_real(server, proxies):
    with subprocess.Popen([TESTBED, "restart", server]) as restart:
        for proxy in proxies:
            proxy.cut_all()  # sshd and vsftpd leave their sessions running
    assert restart.returncode == 0


@contextmanager
def _own_servers(folder):
    installed = Path(os.environ.get("TESTBED", "/var/tmp/dag-testbed"), "storage", "programs")
    os.chmod(folder, 0o755)
    os.mkdir(Path(folder, "storage"))
    if installed.exists():
        Path(folder, "storage", "programs").symlink_to(installed)
    os.environ.update(TESTBED=folder, PORT_OFFSET="1000")
    try:
        subprocess.run([TESTBED, "start"], check=True)
        yield
    finally:
        subprocess.run([TESTBED, "stop"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-power-cuts", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        _own_servers(folder),
        Storage(folder) as storage,
        ExitStack() as mounts,
    ):
        os.environ.update(storage.environment)
        if disk := None if options.no_power_cuts else Disk(Path(folder), (512 + options.files) * MIB):
            mounts.callback(disk.unmount)
        campaign = Campaign(storage, folder, options.seed, disk)
        mounts.callback(campaign.queue.close)
        try:
            campaign.run(options.files, options.kills, _restart_for_real)
        except AssertionError as error:
            sys.exit(f"FAILED\n{error}")
        finally:
            print(
                *(f"{name.replace('_', ' ')}: {count}" for name, count in campaign.counts.items()), sep="\n"
            )
    print("Every file arrived whole, and none was ever seen wrong.")


if __name__ == "__main__":
    main()
