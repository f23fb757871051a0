"""The tests that every backend must pass. They need pytest, and a folder that both jobs and tests can see.

from dagman.testing import BackendContract

class TestMyBackend(BackendContract):
    @pytest.fixture
    def make_backend(self):
        return lambda context: MyBackend(context._replace(settings={"queue": "short"}))
"""

import os
import select
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pytest

from dagman.backend import (
    Backend,
    Context,
    Ended,
    Event,
    HeldThere,
    HoldCode,
    Interrupted,
    Launch,
    Refused,
    RunEvent,
    Started,
    Stopped,
)
from dagman.job import Job, Transfer

__all__ = ["BackendContract", "Driver"]

_LAST = (Ended, Stopped, Interrupted, Refused)
_Kind = TypeVar("_Kind")


class Driver:
    """Plays the manager: it makes launches, hands them to a backend, and waits for events."""

    def __init__(
        self, make_backend: Callable[[Context], Backend], folder: Path, patience: float = 60
    ) -> None:
        self.folder = folder
        self.context = Context(os.urandom(6).hex(), str(folder / "backend"), {}, {})
        self.backend = make_backend(self.context)
        self.seen: dict[str, list[Event]] = {}  # by tag, since the last restart
        self._make_backend = make_backend
        self._patience = patience
        self._launches = 0
        self._open: set[str] = set()

    def launch(self, script: str = "", **fields: Any) -> Launch:
        """A launch of these shell commands. `fields` are those of `Job`."""
        self._launches += 1
        number = self._launches
        if "executable" not in fields:
            path = self.folder / f"job{number}.sh"
            path.write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
            path.chmod(0o755)
            fields["executable"] = str(path)
        job = Job(**{"arguments": (), "folder": str(self.folder), **fields})
        return Launch(f"{number}.0.1", job, f"node{number}", cluster=number, order=(0, number))

    def path(self, name: str) -> str:
        """A file in the folder, quoted for a script that may run elsewhere."""
        return shlex.quote(str(self.folder / name))

    def gate(self, name: str) -> str:
        """Shell commands that add a line to the file `NAME.ran`, and then wait for `open_gate`."""
        return f"echo $$ >>{self.path(name + '.ran')}; until [ -e {self.path(name)} ]; do sleep 0.05; done"

    def open_gate(self, name: str) -> None:
        (self.folder / name).touch()

    def lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def submit(self, *launches: Launch) -> None:
        self._open.update(launch.tag for launch in launches)
        self.backend.submit(launches)

    def run(self, script: str = "", **fields: Any) -> Any:
        """Run one job, and return its last event."""
        launch = self.launch(script, **fields)
        self.submit(launch)
        return self.last(launch)

    def restart(self, *launches: Launch, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Close the backend, and have a new one adopt these launches."""
        self.backend.close()
        meanwhile()
        self.seen, self._open = {}, {launch.tag for launch in launches}
        self.backend = self._make_backend(self.context)
        self.backend.adopt(launches)

    def wait_for(self, launch: Launch, kind: type[_Kind] | tuple[type, ...]) -> Any:
        """The launch's first event of this kind. Events are fetched only when the backend says it has some."""
        deadline = time.monotonic() + self._patience
        while not (found := [event for event in self.seen.get(launch.tag, []) if isinstance(event, kind)]):
            told = self.seen.get(launch.tag)
            assert launch.tag in self._open, f"launch {launch.tag} is over, after {told}"
            assert self._fetch(deadline - time.monotonic()), f"no {kind} for launch {launch.tag}, only {told}"
        return found[0]

    def last(self, launch: Launch) -> Any:
        return self.wait_for(launch, _LAST)

    def until(self, condition: Callable[[], object], listening: bool = True) -> None:
        deadline = time.monotonic() + self._patience
        while not condition():
            assert time.monotonic() < deadline, "the awaited condition never came true"
            if listening:
                self._fetch(0.02)
            else:
                time.sleep(0.02)

    def assert_nothing_is_kept(self) -> None:
        assert not os.path.exists(self.context.folder) or not os.listdir(self.context.folder)

    def finish(self) -> None:
        """Cancel what is left, and close the backend."""
        try:
            if self._open:
                self.backend.cancel(sorted(self._open))
                self.until(lambda: not self._open)
        finally:
            self.backend.close()

    def _fetch(self, seconds: float) -> bool:
        if seconds <= 0 or not select.select([self.backend.fileno()], [], [], seconds)[0]:
            return False
        for event in self.backend.events():
            if not isinstance(event, RunEvent):
                assert event.tag in self._open, f"{event} concerns no launch that is under way"
                self.seen.setdefault(event.tag, []).append(event)
                if isinstance(event, _LAST):
                    self._open.remove(event.tag)
        return True


class BackendContract:
    """Subclass it under a name that pytest collects, and override `make_backend`."""

    #: The longest wait for an event, in seconds.
    patience: float = 120

    @pytest.fixture
    def make_backend(self) -> Callable[[Context], Backend]:
        """Return what makes your backend from a context. It is called again for each restart."""
        raise NotImplementedError("override the make_backend fixture")

    @pytest.fixture
    def folder(self, tmp_path: Path) -> Path:
        """Override it if your jobs cannot see pytest's temporary folders."""
        return tmp_path

    @pytest.fixture
    def driver(self, make_backend: Callable[[Context], Backend], folder: Path) -> Iterator[Driver]:
        driver = Driver(make_backend, folder, self.patience)
        yield driver
        driver.finish()

    def test_making_and_checking_start_nothing(self, driver: Driver) -> None:
        assert [problem for problem in driver.backend.check(driver.launch().job) if not problem.warning] == []
        driver.assert_nothing_is_kept()

    def test_preparing_for_no_launch_leaves_nothing(self, driver: Driver) -> None:
        driver.backend.prepare()
        driver.restart(meanwhile=driver.assert_nothing_is_kept)

    def test_a_job_starts_and_ends(self, driver: Driver) -> None:
        launch, descriptor = driver.launch(f"echo once >>{driver.path('ran')}"), driver.backend.fileno()
        driver.submit(launch)
        ended = driver.last(launch)
        assert isinstance(ended, Ended)
        assert ended.code == 0
        assert driver.wait_for(launch, Started).time <= ended.time
        assert driver.lines("ran") == ["once"]
        assert driver.backend.fileno() == descriptor

    def test_exit_codes_and_signals_are_told_apart(self, driver: Driver) -> None:
        codes = {"exit 3": 3, "exit 137": 137, "exit 255": 255, "kill -KILL $$": -signal.SIGKILL}
        launches = [driver.launch(script) for script in codes]
        driver.submit(*launches)
        assert [driver.wait_for(launch, Ended).code for launch in launches] == list(codes.values())

    def test_a_failure_carries_the_end_of_stderr(self, driver: Driver) -> None:
        ended = driver.run("echo first >&2; echo the cause >&2; exit 1", error=str(driver.folder / "err"))
        assert ended.stderr.splitlines()[-1] == "the cause"

    def test_arguments_and_environment_stay_text(self, driver: Driver) -> None:
        words = ["two words", "", "$HOME; `true` *", "it's", '"quoted"', "50%j", "né"]
        script, output = """printf '%s\\n' "$@" "$WORD" """, str(driver.folder / "out put%j")
        driver.run(script, arguments=words, environment={"WORD": "a $b 'c'"}, output=output)
        assert driver.lines("out put%j") == [*words, "a $b 'c'"]

    def test_streams_are_connected(self, driver: Driver) -> None:
        (driver.folder / "input").write_text("fed\n")
        driver.run(
            "cat; echo complained >&2", **{n: str(driver.folder / n) for n in ("input", "output", "error")}
        )
        assert (driver.lines("output"), driver.lines("error")) == (["fed"], ["complained"])

    def test_files_travel_through_a_sandbox(self, driver: Driver) -> None:
        (driver.folder / "data").write_text("in\n")
        transfer = Transfer(sandbox=True, inputs=("data",), outputs=("result",))
        assert driver.run("cat data >result; echo x >unlisted", transfer=transfer).code == 0
        assert (driver.lines("result"), driver.lines("unlisted")) == (["in"], [])

    def test_a_missing_input_holds_the_job(self, driver: Driver) -> None:
        launch = driver.launch(transfer=Transfer(sandbox=True, inputs=("absent",)))
        driver.submit(launch)
        held = driver.wait_for(launch, HeldThere if driver.backend.applies_policy else Stopped)
        assert held.code == HoldCode.INPUT_TRANSFER
        assert "absent" in held.reason

    def test_many_jobs_run_once_each(self, driver: Driver) -> None:
        launches = [driver.launch(f"echo {number} >>{driver.path('ran')}") for number in range(12)]
        driver.submit(*launches[:5])
        driver.submit(*launches[5:])
        assert [driver.wait_for(launch, Ended).code for launch in launches] == [0] * 12
        assert sorted(map(int, driver.lines("ran"))) == list(range(12))

    def test_cancel_ends_the_whole_tree(self, driver: Driver) -> None:
        launch = driver.launch(f"while :; do echo >>{driver.path('beats')}; sleep 0.05; done & wait")
        driver.submit(launch)
        driver.until(lambda: driver.lines("beats"))
        driver.backend.cancel([launch.tag])
        assert driver.wait_for(launch, Interrupted).how == "cancelled"
        time.sleep(0.2)
        beats = len(driver.lines("beats"))
        time.sleep(0.5)
        assert len(driver.lines("beats")) == beats

    def test_cancel_straight_after_submit(self, driver: Driver) -> None:
        launch = driver.launch(driver.gate("gate"))
        driver.submit(launch)
        driver.backend.cancel([launch.tag])
        assert driver.wait_for(launch, Interrupted).how == "cancelled"

    def test_cancel_of_an_ended_launch_says_nothing_more(self, driver: Driver) -> None:
        launch = driver.launch()
        driver.submit(launch)
        driver.last(launch)
        driver.backend.cancel([launch.tag])
        assert driver.run().code == 0

    def test_withdraw_leaves_a_running_job_alone(self, driver: Driver) -> None:
        launch = driver.launch(driver.gate("gate"))
        driver.submit(launch)
        driver.wait_for(launch, Started)
        driver.backend.withdraw([launch.tag])
        driver.open_gate("gate")
        assert driver.wait_for(launch, Ended).code == 0

    def test_a_withdrawn_launch_has_either_run_or_is_unsent(self, driver: Driver) -> None:
        launches = [driver.launch(f"echo {number} >>{driver.path('ran')}") for number in range(8)]
        driver.submit(*launches)
        driver.backend.withdraw([launch.tag for launch in launches])
        lasts = [driver.last(launch) for launch in launches]
        ended = [number for number, last in enumerate(lasts) if isinstance(last, Ended)]
        assert all(isinstance(last, Ended) or last.how == "unsent" for last in lasts)
        assert sorted(map(int, driver.lines("ran"))) == ended

    def test_adopt_finds_a_running_job(self, driver: Driver) -> None:
        launch = driver.launch(driver.gate("gate") + "; exit 4")
        driver.submit(launch)
        driver.until(lambda: driver.lines("gate.ran"))
        driver.restart(launch)
        driver.wait_for(launch, Started)
        driver.open_gate("gate")
        assert driver.wait_for(launch, Ended).code == 4
        assert len(driver.lines("gate.ran")) == 1

    def test_adopt_collects_a_job_that_ended_meanwhile(self, driver: Driver) -> None:
        def let_it_end() -> None:
            driver.open_gate("gate")
            driver.until((driver.folder / "over").exists, listening=False)
            time.sleep(0.5)

        launch = driver.launch(f"{driver.gate('gate')}; : >{driver.path('over')}; exit 5")
        driver.submit(launch)
        driver.until(lambda: driver.lines("gate.ran"))
        driver.restart(launch, meanwhile=let_it_end)
        assert driver.wait_for(launch, Ended).code == 5
        assert len(driver.lines("gate.ran")) == 1

    def test_adopt_knows_what_was_never_sent(self, driver: Driver) -> None:
        sent, unsent = driver.launch(driver.gate("gate")), driver.launch(f"echo >{driver.path('ran')}")
        driver.submit(sent)
        driver.until(lambda: driver.lines("gate.ran"))
        driver.restart(sent, unsent)
        assert driver.wait_for(unsent, Interrupted).how == "unsent"
        assert driver.lines("ran") == []

    def test_a_launch_sent_just_before_a_restart_runs_at_most_once(self, driver: Driver) -> None:
        launch = driver.launch(f"echo once >>{driver.path('ran')}")
        driver.submit(launch)
        driver.restart(launch)
        last = driver.last(launch)
        assert isinstance(last, Ended) or last.how == "unsent"
        assert driver.lines("ran") == (["once"] if isinstance(last, Ended) else [])

    def test_an_adopted_job_can_be_cancelled(self, driver: Driver) -> None:
        launch = driver.launch(driver.gate("gate"))
        driver.submit(launch)
        driver.until(lambda: driver.lines("gate.ran"))
        driver.restart(launch)
        driver.backend.cancel([launch.tag])
        assert driver.wait_for(launch, Interrupted).how == "cancelled"
