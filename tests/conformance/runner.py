#!/usr/bin/env python3
"""Play DAG cases, and compare what they print with what HTCondor's own DAGMan made them print.

    runner.py [CASE_OR_FOLDER ...]         with the `dag` on PATH
    runner.py --flags='--backend slurm'    with other flags for `dag submit`
    runner.py --settings dagman.toml       with a site's settings
    runner.py --htcondor [--record]        with condor_submit_dag (see tests/testbed/htcondor)

A case is one text file: a description, then files that each begin with a line `-- path --`.
A file that starts with `#!` is made executable. Two names are special: `run` is a bash script
that drives the case, and `expected` is its recorded output. `run` can call

    submit ARGS...    submit a DAG, wait for its end, print `exit N`
    submit_file ARGS  the same for a lone submit file, with condor_submit's meaning; it prints nothing
    marked FILE       print the DONE and RETRY lines of a rescue file, sorted
    condor_*          HTCondor's commands: our stand-ins, or with --htcondor the real ones
"""

import argparse
import contextlib
import difflib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

CASES = Path(__file__).parent / "cases"
FUNCTIONS = Path(__file__).with_name("functions.bash")
KEEP_FINISHED = ("edited-dag",)  # DAGMan keeps finished nodes that were edited, where we would ask
POOL_USER = "dagtest"  # HTCondor takes no job from root
POOL_SCRATCH = Path("/var/tmp")  # condor_dagman refuses folders in /tmp


class Player(NamedTuple):
    """Who plays the cases, and how."""

    flags: str = "--cpus 8"  # for `dag submit`, split at white space
    settings: Path | None = None  # a dagman.toml
    htcondor: bool = False  # `submit` is the real condor_submit_dag
    user: str | None = None
    scratch: Path | None = None  # where the cases' folders are made
    environment: Mapping[str, str] | None = None  # in place of that of this process
    timeout: float = 180
    python: str | None = None  # runs `dag` and the stand-ins, in place of the one that they name


class Outcome(NamedTuple):
    printed: str
    top: Path  # holds the case's folder, and what `submit` said
    ended: bool

    def report(self, expected: str) -> str:
        lines = expected.splitlines(), self.printed.splitlines()
        difference = difflib.unified_diff(*lines, "expected", "printed", lineterm="")
        return "\n".join([f"kept in {self.top}", *difference])

    def said(self) -> str:
        return (self.top / "submit.log").read_text(errors="replace")

    def discard(self) -> None:
        shutil.rmtree(self.top, ignore_errors=True)


def pool_player() -> Player:
    """The real DAGMan."""
    return Player(htcondor=True, user=POOL_USER if os.geteuid() == 0 else None, scratch=POOL_SCRATCH)


def find_cases(place: Path = CASES) -> list[Path]:
    return sorted(place.rglob("*.case")) if place.is_dir() else [place]


def sections(text: str) -> dict[str, str]:
    parts = re.split(r"^-- (.+) --\n", text, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def read_case(case: Path) -> dict[str, str]:
    return sections(case.read_bytes().decode())  # bytes, as some cases are about line ends


def expected_of(case: Path) -> str:
    return read_case(case).get("expected", "nothing is recorded\n")


def unpack(files: Mapping[str, str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        if name not in ("run", "expected"):
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)


def environment_for(player: Player, top: Path) -> dict[str, str]:
    inherited = player.environment or os.environ
    environment = {name: value for name, value in inherited.items() if not name.startswith("XDG_")}
    environment.pop("DAGMAN_SETTINGS", None)
    if player.settings:
        environment["DAGMAN_SETTINGS"] = str(player.settings.resolve())
    own = {"HOME": str(top), "LC_ALL": "C", "FLAGS": player.flags, "LOG": str(top / "submit.log")}
    return environment | own | {"DAGMAN_ACCOUNT": str(top / "account")}  # cases run side by side


def with_stand_ins(environment: dict[str, str], player: Player, top: Path) -> dict[str, str]:
    """The stand-ins take no flags of ours, so the user's own dagman.toml says what the player's flags say."""
    from dagman.condor.stand_in_scripts import write_stand_ins

    write_stand_ins(str(top / "bin"))
    for script in (top / "bin").iterdir() if player.python else ():
        script.write_text(script.read_text().replace(shlex.quote(sys.executable), player.python))
    backend = re.search(r"--backend[ =](\S+)", player.flags)
    settings = top / ".config/dagman/dagman.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text(f'backend = "{backend[1] if backend else "local"}"\n[local]\ncpus = 8\n')
    return environment | {"PATH": f"{top / 'bin'}{os.pathsep}{environment['PATH']}"}


def end_group(leader: subprocess.Popen[bytes]) -> None:
    """End a case that overran. TERM lets the manager remove its jobs."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
    leader.wait()


def run_script(script: str, top: Path, player: Player) -> Outcome:
    """Run a case's script in the folder `top/case`."""
    folder = top / "case"
    (top / "submit.log").touch()
    environment = environment_for(player, top)
    if not player.htcondor and re.search(r"\bcondor_[a-z]", script):
        environment = with_stand_ins(environment, player, top)
    if player.user:
        subprocess.run(["chown", "-R", player.user, top], check=True)
    manager = "submit_to_dagman" if player.htcondor else "submit_to_dag"
    prelude = (
        f'{FUNCTIONS.read_text()}submit() {{ {manager} "$@"; }}\nsubmit_file() {{ file_{manager} "$@"; }}\n'
    )
    if player.python:
        prelude += f'dag() {{ {player.python} "$(type -P dag)" "$@"; }}\n'
    ended = True
    with open(top / "printed", "wb") as printed:
        shell = subprocess.Popen(
            ["bash", "-c", prelude + script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=subprocess.STDOUT,
            user=player.user,
            group=player.user,
            start_new_session=True,
        )
        try:
            shell.wait(player.timeout)
        except subprocess.TimeoutExpired:
            ended = False
            end_group(shell)
    text = (top / "printed").read_text(errors="replace").replace(str(folder), "$CASE")
    return Outcome(text if ended else f"{text}the case did not end in {player.timeout} s\n", top, ended)


def play(case: Path, player: Player) -> Outcome:
    """Run one case in a new folder."""
    top = Path(tempfile.mkdtemp(prefix=f"{case.stem}-", dir=player.scratch)).resolve()
    files = read_case(case)
    unpack(files, top / "case")
    if case.stem in KEEP_FINISHED:
        player = player._replace(flags=f"{player.flags} --keep-finished")
    return run_script(files["run"], top, player)


def record(case: Path, printed: str) -> None:
    question = case.read_bytes().decode().split("-- expected --\n")[0]
    case.write_bytes(f"{question}-- expected --\n{printed}".encode())


def judge(case: Path, player: Player, options: argparse.Namespace) -> bool:
    outcome = play(case, player)
    if options.record and outcome.ended:
        record(case, outcome.printed)
    expected = expected_of(case)
    if outcome.printed != expected:
        print(f"FAIL {case}: {outcome.report(expected)}", flush=True)
        return False
    if options.keep:
        print(f"{case}: kept in {outcome.top}", flush=True)
    else:
        outcome.discard()
    return True


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("places", nargs="*", type=Path, default=[CASES])
    parser.add_argument("--flags", default=Player().flags, help="for `dag submit` (default: %(default)s)")
    parser.add_argument("--settings", type=Path, help="a dagman.toml for `dag submit`")
    parser.add_argument("--htcondor", action="store_true", help="play with the real DAGMan")
    parser.add_argument("--record", action="store_true", help="store the real DAGMan's answers in the cases")
    parser.add_argument("--keep", action="store_true", help="keep the folders of cases that pass, too")
    parser.add_argument("--user", help="play as this user")
    parser.add_argument("--jobs", type=int, default=8, help="cases at a time (default: %(default)s)")
    parser.add_argument("--timeout", type=int, default=Player().timeout, help="seconds for one case")
    options = parser.parse_args()
    if options.record and not options.htcondor:
        parser.error("only the real DAGMan's answers are recorded: add --htcondor")
    program = "condor_submit_dag" if options.htcondor else "dag"
    if not shutil.which(program):
        parser.error(f"there is no `{program}` on PATH")
    return options


def main() -> int:
    options = read_options()
    player = pool_player() if options.htcondor else Player(options.flags, options.settings)
    player = player._replace(user=options.user or player.user, timeout=options.timeout)
    cases = [case for place in options.places for case in find_cases(place)]
    with ThreadPoolExecutor(options.jobs) as threads:
        passed = sum(threads.map(lambda case: judge(case, player, options), cases))
    print(f"{passed} passed, {len(cases) - passed} failed")
    return 0 if cases and passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
