"""The two promises, against a real installation of an earlier release.

    python -m tests.campaign.upgrade [--release COMMIT] [--keep FOLDER] [NAME...]

The release is installed beside this checkout, from git's history. The programs of its manual must give the same files
under both, and what it leaves finished, failed or killed must be finished by this one with nothing repeated.
NAME picks the checks whose names hold it. Slurm and HTCondor are the test beds.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.backends.htcondor.pool import pool_environment
from tests.backends.slurm.clusters import Cluster
from tests.backends.ssh.servers import Server
from tests.campaign.shared_url import serving
from tests.examples import ROOT
from tests.waiting import processes_in, until

FIRST_RELEASE = "151bb4c"


class Version:
    """An installation, and the home folder of the one user who runs them all."""

    def __init__(self, programs, home):
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("XDG_")},
            "HOME": str(home),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "DAGMAN_CACHE": str(home / "cache"),
            "SLURM_CONF": Cluster().config,
        }

    def start(self, script, folder):
        return subprocess.Popen(
            ["bash", "-e", "-c", script],
            cwd=folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, script, folder, exits=0):
        process = self.start(script, folder)
        said = process.communicate(timeout=600)[0]
        assert process.returncode == exits, f"{script} exited {process.returncode}:\n{said}"
        return said


def install(commit, top):
    """The release's source, and the folder of its programs."""
    source, programs = top / "source", top / "venv/bin"
    if not (programs / "dag").exists():
        source.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
        subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
        subprocess.run(
            [programs / "pip", "install", "-q", "-c", source / "requirements.lock", source], check=True
        )
    return source, programs


def ssh_hosts(top, stack, hidden=None, **hosts):
    server = Server(top / "sshd", hidden=hidden).start()
    stack.callback(server.stop)
    for program in ("sort", "awk", "hostname", "uname", "sleep"):
        (server.bin / program).symlink_to(shutil.which(program))
    return server.settings(**hosts)


# The programs of the release's manual.


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def follow_page(page, version, folder, _stack):
    said = ""
    for language, text in blocks(page):
        if language == "sh":
            said = version.run(text, folder)
        elif language == "python":
            (folder / "flow.py").write_text(text)
            said = version.run("python flow.py", folder)
        elif language == "text":
            assert text in said, f"{page.name} shows\n{text}\nbut the commands said\n{said}"


def follow_python_page(page, version, folder, _stack):
    """Its blocks are one script, and each `print` ends in a comment with its output."""
    (folder / "books").mkdir()
    for name, words in {"a": "One", "b": "One Two", "c": "One Two Three"}.items():
        (folder / f"books/{name}.txt").write_text(words)
    script = "\n".join(text for _, text in blocks(page))
    (folder / "flow.py").write_text(script)
    promised = re.findall(r"^ *print\(.*\)  # (.*)$", script, re.MULTILINE)
    said = version.run("python flow.py", folder).splitlines()
    assert [line for line in said if line in promised] == promised, said


def run_python_example(script, version, folder, _stack):
    shutil.copy(script, folder)
    version.run(f"python {script.name} 2>/dev/null | tail -n 1 >answer; test -s answer", folder)


def run_dag_example(example, version, folder, stack):
    shutil.copytree(example, folder, dirs_exist_ok=True)
    readme, settings = folder / "README.md", folder / "dagman.toml"
    if settings.exists() and "[ssh.hosts" in settings.read_text():
        with settings.open("a") as file:
            file.write(ssh_hosts(folder.with_suffix(".host"), stack))
    fenced = [text for language, text in blocks(readme) if language == "sh" and "sbatch" not in text]
    version.run("\n".join(fenced or re.findall(r"^    (dag .*)", readme.read_text(), re.MULTILINE)), folder)


def results_in(folder):
    """The user's own files. Of those that hold random numbers, times or hosts, only the names."""
    ours = r"\.dag\b|\.files/|\.dagman-|\.(log|html|toml)$|__pycache__|^logs/"
    varying = r"^busiest\.txt|^counts/|/(north|east|south|west)\.txt"
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {
        name: None if re.search(varying, name) else (folder / name).read_bytes()
        for name in names
        if not re.search(ours, name)
    }


def gives_the_same_files(program, old, new, top, stack):
    for name, version in {"old": old, "new": new}.items():
        (top / name).mkdir()
        program(version, top / name, stack)
    before, after = results_in(top / "old"), results_in(top / "new")
    assert before, "it made no file to compare"
    assert not (differing := {name for name, _ in before.items() ^ after.items()}), differing


# Runs that the release leaves behind. Each job notes its start. `middle` waits for `gate`, and needs `mended`.

STEP = """#!/bin/sh
PATH=/usr/bin:/bin
echo "$1" >>{top}/started
if [ "$1" = middle ]; then
  until [ -e {top}/gate ]; do sleep 0.1; done
  [ -e {top}/mended ] || exit 3
fi
echo "$1" >"$1.out"
"""
SUBMIT_FILE = "executable = step.sh\narguments = $(JOB)$(part:)\ntransfer_output_files = $(JOB)$(part:).out\n"
FILES = {
    "step.sub": f"{SUBMIT_FILE}queue\n",
    "three.sub": f"{SUBMIT_FILE}queue part in 1, 2, 3\n",
    "inner.dag": "JOB inside step.sub\n",
    "copy.stork": '[ dap_type = transfer; src_url = "first.out"; dest_url = "copied.out"; ]\n',
    "w.dag": "JOB first step.sub\nJOB three three.sub\nSUBDAG EXTERNAL inner inner.dag\nDATA copy copy.stork\n"
    "JOB middle step.sub\nJOB last step.sub\n"
    "PARENT first CHILD three inner copy\nPARENT three inner copy CHILD middle\nPARENT middle CHILD last\n",
    "flow.py": """import subprocess, sys
from dagman import Workflow

def step(name, *earlier):
    subprocess.run(["./step.sh", name], check=True)
    return [*earlier, name]

wf = Workflow("w")
first = wf.python(step, "first", outputs="first.out")
three = [wf.shell(f"./step.sh three{part}", after=first) for part in (1, 2, 3)]
inside = wf.shell(["./step.sh", "inside"], inputs="first.out", outputs="inside.out")
copy = wf.transfer("first.out", "copied.out")
last = wf.python(step, "last", wf.python(step, "middle", first, after=[*three, inside, copy]))
run = wf.run()
sys.exit(not run.ok or run[last] != [[["first"], "middle"], "last"])
""",
}
JOBS = ("first", "three1", "three2", "three3", "inside", "middle", "last")


def finishes_the_run(kind, ending, old, new, top, stack):
    work, backend = top / "work", kind.partition("-")[0]
    work.mkdir()
    for name, text in {**FILES, "step.sh": STEP.format(top=top)}.items():
        if not (kind == "python" and name == "w.dag"):
            (work / name).write_text(text)
    (work / "step.sh").chmod(0o755)
    if backend == "ssh":
        hidden = work if kind == "ssh-unshared" else None
        (work / "dagman.toml").write_text(ssh_hosts(top, stack, hidden, node1="cpus = 2"))
    submit = "exec python flow.py" if kind == "python" else f"exec dag submit --backend {backend} w.dag"
    gate, mended, started = top / "gate", top / "mended", top / "started"
    expected = Counter(JOBS)

    if ending == "finished":
        gate.touch(), mended.touch()
        old.run(submit, work)
        new.run(submit, work, exits=0 if kind == "python" else 1)
    elif ending == "failed":
        gate.touch()
        old.run(submit, work, exits=1)
        mended.touch()
        new.run(submit, work)
        expected["middle"] += 1
    else:
        mended.touch()
        script = old.start(submit, work)
        until(lambda: started.exists() and "middle" in started.read_text())
        for manager in {script.pid} | managers_in(work):
            os.kill(manager, signal.SIGKILL)
        script.wait()
        if ending == "killed, and its job ended":
            gate.touch()
        else:
            threading.Timer(10, gate.touch).start()
        new.run(submit, work)

    assert Counter(started.read_text().split()) == expected, started.read_text().split()
    made = {path.stem: path.read_text().strip() for path in work.glob("*.out")}
    assert made == {**{job: job for job in JOBS}, "copied": "first"}, made
    assert "done" in new.run("dag status w.dag; dag history; dag report w.dag", work)


def command_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def managers_in(folder):
    """A script's manager is a process of its own."""
    return {
        pid for pid in processes_in(folder) if "w.dag\0" in command_of(pid) and "dagman" in command_of(pid)
    }


# Transfers that the release leaves half done.

CONTENT = os.urandom(1 << 20) * 24


class StallsHalfWay(BaseHTTPRequestHandler):
    """Sends CONTENT, but its second half only once the server's `goes_on` is set."""

    def __init__(self, *arguments, directory):
        super().__init__(*arguments)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        first, last = re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        start, end = int(first), min(int(last or len(CONTENT)) + 1, len(CONTENT))
        self.send_response(206 if self.headers["Range"] else 200)
        if self.headers["Range"]:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(CONTENT)}")
        for name, value in {"Content-Length": end - start, "ETag": '"1"', "Accept-Ranges": "bytes"}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return start, end

    def do_GET(self):
        start, end = self.do_HEAD()
        if not self.server.goes_on.is_set():
            self.wfile.write(CONTENT[start : min(end, len(CONTENT) // 2)])
            self.server.goes_on.wait()
        else:
            with suppress(ConnectionError):  # a client that only wanted the headers
                self.wfile.write(CONTENT[start:end])
                self.server.sent_later += end - start


def finishes_the_transfer(begin, go_on, old, new, top, stack):
    web = stack.enter_context(serving(top, StallsHalfWay))
    web.goes_on, web.sent_later = threading.Event(), 0
    (top / "get.stork").write_text(f'[ dap_type = transfer; src_url = "{web.url}/big"; dest_url = "big"; ]\n')
    (top / "w.dag").write_text("DATA get get.stork\n")
    command = old.start(begin, top)
    until(lambda: any(part.stat().st_size > len(CONTENT) // 3 for part in top.glob("*.part")))
    for pid in processes_in(top):  # the command and its scheduler
        os.kill(pid, signal.SIGKILL)
    command.wait()
    web.goes_on.set()
    new.run(go_on, top)
    assert (top / "big").read_bytes() == CONTENT
    assert 0 < web.sent_later < len(CONTENT) * 0.7, (
        f"it fetched {web.sent_later} of {len(CONTENT)} bytes again"
    )
    assert not list(top.glob("*.part*"))


def checks(source):
    manual = source / "docs"
    programs = {
        "README": partial(follow_page, source / "README.md"),
        "tutorial": partial(follow_page, manual / "tutorial.md"),
        "python page": partial(follow_python_page, manual / "python.md"),
        **{path.name: partial(run_python_example, path) for path in source.glob("examples/python/*.py")},
        **{path.name: partial(run_dag_example, path) for path in source.glob("examples/dags/*")},
    }
    for name, program in programs.items():
        yield f"program: {name}", partial(gives_the_same_files, program)
    for kind in ("local", "python", "slurm", "ssh", "ssh-unshared"):
        for ending in ("finished", "failed", "killed, and its job runs on", "killed, and its job ended"):
            yield f"run: {kind}, {ending}", partial(finishes_the_run, kind, ending)
    yield "transfer: stork", partial(finishes_the_transfer, "stork submit get.stork", "stork wait")
    yield "transfer: DATA node", partial(finishes_the_transfer, "dag submit w.dag", "dag submit w.dag")


def campaign(commit, top, wanted):
    """The names of the checks that failed."""
    source, programs = install(commit, top)
    (top / "wrappers").mkdir(exist_ok=True)
    os.environ.update(pool_environment(top / "wrappers") or {})
    top.chmod(0o755)  # for HTCondor's user
    failed = []
    for name, check in checks(source):
        if wanted and not any(word in name for word in wanted):
            continue
        folder = Path(tempfile.mkdtemp(prefix=re.sub(r"\W+", "-", name), dir=top))
        old, new = (Version(each, folder) for each in (programs, Path(sys.executable).parent))
        try:
            with ExitStack() as stack:
                check(old, new, folder, stack)
        except (AssertionError, subprocess.TimeoutExpired):
            traceback.print_exc()
            failed.append(name)
        print("FAILED" if name in failed else "held  ", name, flush=True)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--release", default=FIRST_RELEASE)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the installation and the runs, which then stay"
    )
    parser.add_argument("names", nargs="*")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(bool(campaign(asked.release, asked.keep or Path(temporary), asked.names)))
