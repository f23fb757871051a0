"""What a submit, a status and the next start cost with 100 requests queued, and with 100,000.

    python -m benchmarks.stork_queue [--requests 100000]

The requests wait for a loopback port that refuses connections. Commands are timed as whole processes, the two
queues taking turns, and the medians are printed. The next start runs from a killed scheduler to the end of a
new transfer.
"""

import argparse
import os
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from stork import Queue

ROUNDS = 7


def fill(folder, count, port):
    requests = (
        {"dap_type": "transfer", "src_url": f"http://127.0.0.1:{port}/{number}", "dest_url": f"{folder}/out/"}
        for number in range(count)
    )
    queue = Queue(Path(folder, f"queue-{count}"))
    began = time.perf_counter()
    queue.submit(requests)
    print(f"{count} requests queued in {time.perf_counter() - began:.2f} s; {peak_memory(queue)}")
    return queue


def scheduler_of(queue):
    while not (scheduler := queue.summary().scheduler):
        time.sleep(0.01)
    return int(scheduler.partition("@")[0])


def peak_memory(queue):
    """Read from Linux's /proc."""
    lines = Path(f"/proc/{scheduler_of(queue)}/status").read_text().splitlines()
    kib = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return f"its scheduler has used at most {kib // 1024} MiB"


def timed(queue, *arguments):
    """Seconds on the clock, and of the command's own CPU."""
    began, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "stork", *arguments, "--queue", queue.folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def measure(queue, file, times):
    times["submit"].append(timed(queue, "copy", file, f"{file}.copy"))
    times["status"].append(timed(queue, "status"))
    os.kill(scheduler_of(queue), signal.SIGKILL)
    times["next start"].append(timed(queue, "copy", file, f"{file}.copy", "--wait"))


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
        print(f"{'seconds (CPU)':14}{counts[0]:>16}{counts[1]:>16}   ratio")
        for name in few:
            medians = [
                [statistics.median(part) for part in zip(*one[name], strict=True)] for one in (few, many)
            ]
            cells = "".join(f"{f'{clock:.3f} ({cpu:.3f})':>16}" for clock, cpu in medians)
            print(f"{name:14}{cells}{medians[1][0] / medians[0][0]:8.2f}")
        for count, queue in zip(counts, queues, strict=True):
            print(f"After a restart with {count}, {peak_memory(queue)}")
            os.kill(scheduler_of(queue), signal.SIGKILL)


if __name__ == "__main__":
    main()
