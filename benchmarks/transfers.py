#!/usr/bin/env python3
"""Measure Stork's transfers on the servers of `tests/testbed/storage`, which must be running.

    transfers.py large [CASE...]     one file of 2 GiB, beside rclone
    transfers.py small [CASE...]     10,000 files of 4 KiB, four at a time, beside rclone
    transfers.py capped [CASE...]    one file of 1 GiB through a proxy that caps each connection at 20 MB/s,
                                     beside rclone; both use four streams
    transfers.py memory [CASE...]    ten files at once, of 20 MiB and then of 200 MiB
    transfers.py resume [CASE...]    kill -9 at 80% of 1 GiB, and count what the next run moves

A case is `file`, or a protocol and a direction such as `sftp-up`; the default is all of them.

Each time is that of a whole command, `stork copy --wait` with a new queue or `rclone copy`, and counts only
if every file arrived whole. Both use one stream for a file (but in `capped`), compare sizes, keep times,
and hash only what they send to S3. Stork syncs what it writes to the local disk, so the same is done for rclone
by a `sync` after its end; the speed in brackets leaves that out, and sets our durable copy against one that is still
in memory.

Start the servers with `sudo SERVED=/dev/shm/served tests/testbed/storage start`. A real server has a disk of its
own; on ours, the queue's last commit would wait until the server's copy of an upload is flushed.
"""

import argparse
import json
import mmap
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from measuring import print_row, skip

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.stork.servers import FaultProxy, Storage, bed
from tests.stork.transfer.killing import RESUMABLE, STORK, share_moved_after_a_kill

MIB = 1 << 20
BLOCK = random.Random(0).randbytes(MIB + 1)  # an odd length, so that no two chunks of a file are alike
CASES = ["file", "http-down", "https-down"]
CASES += [f"{protocol}-{way}" for protocol in ("webdav", "ftp", "sftp", "s3") for way in ("down", "up")]
CAPPED_CASES = ["http-down", "webdav-down", "sftp-down", "sftp-up", "s3-down", "s3-up"]
CAP = 20e6  # bytes a second
RCLONE_FLAGS = """--config /dev/null --quiet --transfers 4 --multi-thread-streams 0 --ignore-checksum
    --webdav-pacer-min-sleep 0 --http-no-head --sftp-disable-hashcheck --sftp-shell-type none
    --s3-upload-concurrency 1 --s3-chunk-size 16M --s3-no-check-bucket --s3-no-head --s3-disable-checksum"""
RCLONE_STREAMS = (
    "--multi-thread-streams 4 --multi-thread-cutoff 32M --s3-upload-concurrency 4 --http-no-head=false"
)
BYTECODE = os.path.join(tempfile.gettempdir(), f"stork-benchmark-{os.getuid()}")

# A small process, since a child's peak memory starts at its parent's. It adopts the detached scheduler.
LAUNCHER = """
import contextlib, ctypes, json, os, resource, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
began = time.perf_counter()
subprocess.run(sys.argv[2:], check=True, stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - began
subprocess.run(["sync", *json.loads(sys.argv[1])], check=True)
synced = time.perf_counter() - began
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([seconds, synced, used.ru_maxrss / 1024]))
"""


class Cost(NamedTuple):
    seconds: float
    synced_seconds: float
    peak_mib: float  # of the largest process


def cap_each_connection(proxy: FaultProxy):
    send, free_at = proxy._send, {}

    def paced(sink, data, direction):
        send(sink, data, direction)
        now = time.monotonic()
        free_at[sink] = max(free_at.get(sink, 0), now - 0.05) + len(data) / CAP
        time.sleep(max(free_at[sink] - now, 0))

    proxy._send = paced


def new_store(storage, protocol, is_capped):
    store = storage.store(protocol, proxied=is_capped and protocol != "file")
    if store.proxy and "_send" not in vars(store.proxy):  # all S3 stores share one
        cap_each_connection(store.proxy)
    return store


def blocks(size):
    return (BLOCK[: size - start] for start in range(0, size, len(BLOCK)))


def put(store, name, size):
    with tempfile.TemporaryFile() if store.protocol == "s3" else open(store.folder / name, "wb") as file:
        file.writelines(blocks(size))
        if store.protocol == "s3":
            file.seek(0)
            store.put(name, file)


def is_whole(store, name, size):
    if store.protocol == "s3":
        file = store.client.get_object(Bucket=store.bucket, Key=store.prefix + name)["Body"]
    else:
        file = open(store.folder / name, "rb")  # noqa: SIM115
    with closing(file):
        return all(file.read(len(block)) == block for block in blocks(size)) and not file.read()


def warm(store, names):
    """rclone drops what it has read from the cache, which the next run would pay for."""
    for name in names if store.protocol != "s3" else ():
        with open(store.folder / name, "rb") as file:
            while file.read(MIB):
                pass


def touch_memory(size):
    """A virtual machine returns idle memory to its host, and the run that needs it next waits to get it back."""
    mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def rclone_place(storage, store):
    """The store's folder as one of rclone's connection strings."""
    values, url = bed(), urlsplit(store.base)
    if store.protocol == "file":
        return store.base
    if store.protocol == "s3":
        endpoint = storage.site["s3"]["endpoint_url"]
        return f":s3,provider=SeaweedFS,env_auth,endpoint='{endpoint}':{url.netloc}{url.path}"
    server = f"host=127.0.0.1,port={url.port},user={url.username}"
    if store.protocol == "sftp":
        # The known_hosts file names the real port, and not the proxy's.
        known = "" if store.proxy else f",known_hosts_file={values['SSH_KNOWN_HOSTS']}"
        return f":sftp,{server},key_file={values['SSH_KEY']}{known}:{url.path}"
    if store.protocol.startswith("http"):
        return f":http,url='{url.scheme}://127.0.0.1:{url.port}':{url.path}/"
    password = subprocess.check_output([values["STORAGE_RCLONE"], "obscure", url.password], text=True).strip()
    if store.protocol == "ftp":
        return f":ftp,{server},pass={password},writing_mdtm:{url.path}"
    return f":webdav,url='http://127.0.0.1:{url.port}',user={url.username},pass={password}:{url.path}"


def run_once(tool, storage, source, protocol, names, size, is_capped):
    destination = new_store(storage, protocol, is_capped)
    with tempfile.TemporaryDirectory() as queue:
        if tool == "stork":
            command = [*STORK, "copy", "--wait", "--queue", queue, source.url(), destination.url()]
            command += [f"--multi-thread-streams={4 if is_capped else 1}"]
        else:
            command = [bed()["STORAGE_RCLONE"], "copy", *RCLONE_FLAGS.split(), "--ca-cert", bed()["HTTPS_CA"]]
            command += RCLONE_STREAMS.split() if is_capped else []
            command += [rclone_place(storage, source), rclone_place(storage, destination)]
        environment = os.environ | storage.environment
        environment.pop("AWS_CA_BUNDLE", None)  # rclone refuses it
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        environment["PYTHONPYCACHEPREFIX"] = BYTECODE
        written = [destination.url(names[0])] if len(names) == 1 else ["--file-system", destination.url()]
        launcher = [sys.executable, "-c", LAUNCHER, json.dumps(written if protocol == "file" else [])]
        os.sync()
        warm(source, names)
        touch_memory(min(2 * size * len(names), 4096 * MIB))
        printed = subprocess.check_output([*launcher, *command], env=environment)
    assert destination.names() == names, f"{tool} left other files than it was given"
    # Reading 10,000 objects back would take longer than the runs.
    checked = names if protocol != "s3" else names[:: len(names) // 200 + 1]
    assert all(is_whole(destination, name, size) for name in checked), f"{tool} made a wrong file"
    destination.delete()
    return Cost(*json.loads(printed))


def measure(case, tools, count, size, runs, at_once=4, is_capped=False):
    """The median cost for each tool, from runs that take turns."""
    protocol, _, direction = case.partition("-")
    ends = ("file", protocol) if direction == "up" else (protocol, "file")
    with tempfile.TemporaryDirectory() as folder, Storage(folder) as storage:
        storage.configure(stork={"max_transfers": at_once, "max_per_host": at_once})
        source, names = new_store(storage, ends[0], is_capped), [f"f{number:05}" for number in range(count)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda name: put(source, name, size), names))
        rounds = [
            [run_once(tool, storage, source, ends[1], names, size, is_capped) for tool in tools]
            for _ in range(runs)
        ]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def compare(cases, count, size, runs, is_capped=False):
    for case in cases:
        measure(case, ["stork"], 1, 1, runs=1)  # compiles the bytecode
        ours, theirs = measure(case, ["stork", "rclone"], count, size, runs, is_capped=is_capped)
        alike = theirs.seconds if case.endswith("-up") else theirs.synced_seconds
        unsynced = "" if case.endswith("-up") else f" ({theirs.seconds / ours.seconds:.2f})"
        work = f"{case}, {count:,} files" if count > 1 else f"{case}, {size // MIB:,} MiB"
        cost = f"{ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB"
        print_row(work, cost, f"{alike:.2f} s", f"{alike / ours.seconds:.2f}{unsynced}")


def memory(cases, size):
    for case in cases:
        sizes = (size // 10, size)
        peaks = {one: measure(case, ["stork"], 10, one, runs=1, at_once=10)[0].peak_mib for one in sizes}
        print_row(case, *(f"{peak:.0f} MiB for files of {one / MIB:g} MiB" for one, peak in peaks.items()))


def resume(cases, size):
    data = b"".join(blocks(size))
    for protocol, direction in RESUMABLE:
        if f"{protocol}-{direction}" in cases:
            with tempfile.TemporaryDirectory() as folder, Storage(folder) as storage:
                share = share_moved_after_a_kill(storage, Path(folder, "queue"), protocol, direction, data)
            print_row(f"{protocol}-{direction}", f"{share:.1%}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["large", "small", "capped", "memory", "resume"])
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES)
    parser.add_argument("--mib", type=int, help="another size for a large file")
    parser.add_argument("--files", type=int, default=10_000, help="another number of small files")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_intermixed_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"no case is named {unknown.pop()}; choose from {', '.join(CASES)}")
    if not bed():
        skip("start the servers first: sudo SERVED=/dev/shm/served tests/testbed/storage start")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its large files are deleted
    if given.what == "large":
        compare(given.cases, 1, (given.mib or 2048) * MIB, given.runs)
    elif given.what == "small":
        compare(given.cases, given.files, 4096, given.runs)
    elif given.what == "capped":
        cases = [case for case in given.cases if case in CAPPED_CASES]
        compare(cases, 1, (given.mib or 1024) * MIB, given.runs, is_capped=True)
    elif given.what == "memory":
        memory(given.cases, (given.mib or 200) * MIB)
    else:
        resume(given.cases, (given.mib or 1024) * MIB)


if __name__ == "__main__":
    main()
