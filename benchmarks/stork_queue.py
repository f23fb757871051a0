"""What a submit, a status and the next start cost with 100 requests queued, and with 100,000.

    stork_queue.py [--requests 100000]

The requests wait for a loopback port that refuses connections. Commands are timed as whole processes, the two
queues taking turns, and the medians are printed. The next start runs from a killed scheduler to the end of a
new transfer.
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from measuring import print_beside, print_row, times

from stork import Queue

ROUNDS = 7


def fill(folder, count, port):
    requests = (
        {"dap_type": "transfer", "src_url": f"http://127.0.0.1:{port}/{number}", "dest_url": f"{folder}/out/"}
        for number in range(count)
    )
    queue = Queue(Path(folder, f"queue-{count}"))
    queue.submit(requests)
    return queue


def scheduler_of(queue):
    while not (scheduler := queue.summary().scheduler):
        time.sleep(0.01)
    return int(scheduler.partition("@")[0])


def peak_mib(queue):
    """Of its scheduler. Read from Linux's /proc."""
    lines = Path(f"/proc/{scheduler_of(queue)}/status").read_text().splitlines()
    kib = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return kib / 1024


def timed(queue, *arguments):
    began = time.perf_counter()
    command = [sys.executable, "-m", "stork", *arguments, "--queue", queue.folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def measure(queue, file, seconds):
    seconds["A submit"].append(timed(queue, "copy", file, f"{file}.copy"))
    seconds["A status"].append(timed(queue, "status"))
    os.kill(scheduler_of(queue), signal.SIGKILL)
    seconds["The next start"].append(timed(queue, "copy", file, f"{file}.copy", "--wait"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=100_000)
    counts = (100, parser.parse_args().requests)
    with tempfile.TemporaryDirectory() as folder, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        file = Path(folder, "file")
        file.write_text("content")
        queues = [fill(folder, count, refusing.getsockname()[1]) for count in counts]
        few, many = defaultdict(list), defaultdict(list)
        for _ in range(ROUNDS):
            measure(queues[0], str(file), few)
            measure(queues[1], str(file), many)
        for name in few:
            medians = {"many": statistics.median(many[name]), "with 100": statistics.median(few[name])}
            print_beside(f"{name} with {counts[1]:,} requests queued", medians)
        least, most = map(peak_mib, queues)
        print_row("The scheduler's memory", f"{most:.0f} MiB", times(most, least, "with 100", "MiB"))
        for queue in queues:
            os.kill(scheduler_of(queue), signal.SIGKILL)


if __name__ == "__main__":
    main()
