"""A folder with a DAG whose steps wait at gates, driven through the `dag` command as a user would."""

import json
from collections import Counter
from contextlib import suppress

from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from tests.waiting import until
from tests.warm.dag import run_dag_command, start_dag

# A step notes that it ran, waits for its gate or for all gates to open, and fails if it is told to.
GATE = """#!/bin/sh
echo "$1" >>ledger
echo "$$ $PPID" >"$1.tmp" && mv "$1.tmp" "$1.started"
until [ -e "$1.open" ] || [ -e all.open ]; do [ -e ledger ] || exit 9; sleep 0.05; done
[ ! -e "$1.fails" ] || { echo "$1 is broken" >&2; exit 3; }
touch "$1.ended"
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.journal = folder / "d.dag.run" / "journal"
        self.managers = []
        self.constants = {}  # as in `DagServer.start`
        self.write("gate.sh", GATE).chmod(0o755)
        self.write("gate.sub", "executable = gate.sh\narguments = $(JOB)\nerror = $(JOB).err\nqueue\n")

    def write(self, name, text=""):
        (self.folder / name).write_text(text)
        return self.folder / name

    def dag(self, nodes, *lines):
        self.write("d.dag", "\n".join([*(f"JOB {name} gate.sub" for name in nodes), *lines]) + "\n")

    def start(self, *flags, **options):
        with open(self.folder / "said", "a") as said:
            words = ["submit", "--cpus", "8", *flags, "d.dag"]
            self.managers.append(start_dag(words, self.folder, said, self.constants, **options))
        return self.managers[-1]

    def crash(self):
        self.managers[-1].kill()
        self.managers[-1].wait()

    def run(self, *words, exits=0):
        """What the command printed, on both streams."""
        ended = run_dag_command(words, self.folder, self.constants)
        said = ended.stdout + ended.stderr
        assert "Traceback" not in said, said
        assert ended.returncode == exits, said
        return said

    def submit(self, *flags, exits=0):
        return self.run("submit", "--cpus", "8", *flags, "d.dag", exits=exits)

    def open(self, *names):
        for name in names:
            self.write(f"{name}.open")

    def await_files(self, ending, *names):
        until(
            lambda: all((self.folder / f"{name}.{ending}").exists() for name in names),
            f"{names} have {ending}",
        )

    def await_start(self, *names):
        self.await_files("started", *names)

    def await_records(self, kind, count=1):
        until(lambda: len(self.records(kind)) >= count, f"the journal has {count} of {kind}")

    def await_running(self, *nodes):
        """Until the manager knows of their start, which can be long after `await_start`."""

        def started():
            names = {str(record["cluster"]): record["node"] for record in self.records("Submitted")}
            return {names.get(record["tag"].partition(".")[0]) for record in self.records("Started")}

        until(lambda: started().issuperset(nodes), f"the journal has the start of {nodes}")

    def await_published(self):
        """Until a live manager's summary, which `dag status` shows, has all that is in the journal now."""
        run = RunFolder(str(self.journal.parent.with_suffix("")))
        length = self.journal.stat().st_size if self.journal.exists() else 0

        def is_published():
            with suppress(FileNotFoundError), open(run.status) as file:
                return json.load(file)["journal_length"] >= length

        until(lambda: not holder_of(run) or is_published(), "the manager has published its summary")

    def pids_of(self, name):
        """The step's process, and the pool's."""
        self.await_start(name)
        return [int(word) for word in (self.folder / f"{name}.started").read_text().split()]

    def records(self, kind):
        lines = self.journal.read_text().split("\n")[:-1] if self.journal.exists() else []
        return [json.loads(line) for line in lines if line.startswith(f'{{"e":"{kind}"')]

    @property
    def said(self):
        return (self.folder / "said").read_text()

    @property
    def ran(self):
        ledger = self.folder / "ledger"
        return Counter(ledger.read_text().split() if ledger.exists() else ())

    def status(self):
        self.await_published()
        return json.loads(self.run("status", "--json"))

    def marked_done(self, number=1):
        lines = (self.folder / f"d.dag.rescue{number:03}").read_text().splitlines()
        return {line.split()[1] for line in lines if line.startswith("DONE")}

    def tidy_up(self):
        self.open("all")
        for manager in self.managers:
            manager.kill()
            manager.wait()
