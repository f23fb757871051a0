"""A run, as the script sees it. All that it tells comes from the journal's facts and the workflow's folder."""

import io
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

from dagman.api.building.wiring import Wiring
from dagman.api.errors import refusal
from dagman.api.functions.calls import script_classes
from dagman.api.job.call import NewerFormat, Raised, read_outcome
from dagman.api.managing import Beginning, RunRequest
from dagman.api.nodes import Node, NodeItem
from dagman.api.snapshot import Snapshot
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.problems import DagmanError, printable
from dagman.common.units import plural
from dagman.engine.state.dag import DagState
from dagman.engine.status import NodeStatus, StateName, status_of
from dagman.folder.layout import shown
from dagman.journal.file import survey
from dagman.recovery.replay import loader_for, replay
from dagman.run.watcher import Watcher
from dagman.views.python_words import in_python
from dagman.views.status import read_status

_KEPT_BYTES = 64 * 2**20  # of stored values, the smallest first, are read before a later run can replace them
_REFRESH_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 0.05


_runs: "WeakSet[Run]" = WeakSet()


class NodeError(DagmanError):
    """A node has no value: it failed without a Python exception to show for it, or it has not run."""


class _JobTraceback(Exception):
    """The cause of an exception that was raised in a job, so that Python prints where."""


class Run:
    """What `Workflow.run` and `Workflow.start` return. Its methods take a node or the name of one."""

    def __init__(
        self,
        wiring: Wiring,
        paths: WorkflowPaths,
        request: RunRequest,
        find: Callable[[Node | str], Node],
        beginning: Beginning,
        manager: "subprocess.Popen[bytes] | None" = None,
        witnessed: Snapshot | None = None,
    ) -> None:
        """What was `witnessed` of a run in this process, from its beginning to its end, spares a replay."""
        self._wiring, self._paths, self._request, self._find = wiring, paths, request, find
        self._run_folder = request.run_folder
        self._manager, self._run_id, self._planned = manager, beginning.run_id, beginning.reasons
        self._latest = witnessed
        self._ended_ns = 0  # by the file system's clock. A value that is newer belongs to a later run
        self._kept: dict[str, bytes] = {}
        self._completed: dict[str, StateName] = {}  # what `as_completed` has given out
        _runs.add(self)
        if witnessed:
            witnessed.length = os.path.getsize(self._run_folder.journal)
        if manager is None:
            self._conclude()

    @property
    def file(self) -> str:
        """The DAG file, for `dag status` and the other commands."""
        return self._run_folder.dag_file

    @property
    def reasons(self) -> Mapping[str, str]:
        """By name, the nodes that this run had to run, and why. The others were up to date. Until its parents are
        done, a node counts that may yet turn out to be so."""
        return self._snapshot().reasons

    @property
    def finished(self) -> bool:
        """Whether the run is over. It does not wait."""
        return self._manager is None or self._manager.poll() is not None

    @property
    def ok(self) -> bool:
        """Whether the workflow succeeded. Waits for its end."""
        return self.wait(quiet=True)._snapshot().code == 0

    def wait(self, timeout: float | None = None, *, quiet: bool = False) -> "Run":
        """Wait for the end, and show progress meanwhile. Raises `TimeoutError` if `timeout` seconds pass first.
        Ctrl-C ends the waiting, and not the run."""
        if self._manager and not self._ended_ns:
            if not self.finished:
                self._watch(
                    self._manager, time.monotonic() + (float("inf") if timeout is None else timeout), quiet
                )
            self._conclude()
        return self

    def as_completed(
        self, nodes: Iterable[Node | str] | None = None, timeout: float | None = None
    ) -> Iterator[Node]:
        """Give each of these nodes, or of all, once it is done, has failed or cannot run. `run[node]` then answers
        at once. Raises `TimeoutError` if some are left `timeout` seconds after the first was asked for."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        given = self._wiring.nodes if nodes is None else nodes
        left = {self._find(each) if isinstance(each, str) else each: self._own(each)[0] for each in given}
        while left:
            began, is_over = time.monotonic(), self.finished
            now = self._snapshot()
            names = {node: self._name(own) for node, own in left.items()}
            states = {node: status_of(now.dag, now.dag.graph.index[names[node]]).state for node in left}
            ended = [node for node in left if is_over or states[node] in ("done", "failed", "blocked")]
            pause = max(_LEAST_PAUSE_SECONDS, 4 * (time.monotonic() - began))  # a large run is slow to read
            ended.sort(
                key=lambda node: (states[node] not in ("done", "failed"), now.end_times.get(names[node], 0))
            )
            for node in ended:
                self._completed[left.pop(node).name] = states[node]
                yield node
            if left:
                if time.monotonic() >= deadline:
                    raise TimeoutError(
                        f"{plural(len(left), 'node')} of {shown(self.file)} did not end in time"
                    )
                time.sleep(min(pause, max(0, deadline - time.monotonic())))

    def stop(self) -> "Run":
        """Remove the jobs, and wait until they are gone. A later run goes on from here."""
        if self._manager:
            self._manager.send_signal(signal.SIGINT)
        return self.wait(quiet=True)

    def state(self, node: Node | str) -> StateName:
        """One of waiting, ready, queued, running, retrying, held, stopping, done, failed and blocked."""
        return self._standing(self._own(node)[0]).state

    def attempts(self, node: Node | str) -> int:
        """How often this run has started the node: 0 if it was up to date."""
        return self._snapshot().attempts.get(self._name(self._own(node)[0]), 0)

    def stdout(self, node: Node | str) -> str:
        """What the node's latest job has printed so far."""
        return self._stream(node, 0)

    def stderr(self, node: Node | str) -> str:
        """The same for its errors."""
        return self._stream(node, 1)

    def __getitem__(self, node: Node | NodeItem | str) -> Any:
        """The node's value: what its function returned, what its command printed, or the destination of its
        transfer. Waits for the end of the run, unless `as_completed` has given the node. If the node failed, this
        raises the function's exception, or else `NodeError`."""
        if isinstance(node, NodeItem):
            return self[node.whole][self[node.key] if isinstance(node.key, Node | NodeItem) else node.key]
        own, inner, paths = self._own(node)
        if self.finished or own.name not in self._completed:
            self.wait(quiet=True)
        how, what = paths.value(inner)
        word = self._standing(own).state if self._ended_ns else self._completed[own.name]
        if how == "pickle" and (word == "done" or (word == "failed" and self._has(what))):
            outcome = self._outcome(inner, what)
            if isinstance(outcome, Raised):
                cause = _JobTraceback(f'in the node "{inner.name}":\n\n{outcome.traceback.rstrip()}')
                # A job's SystemExit would end the script without a word.
                raise (outcome.error if isinstance(outcome.error, Exception) else self._error(own)) from cause
            if word == "done":
                return outcome
        if word != "done":
            raise self._error(own)
        return os.fsdecode(self._bytes(inner, what)) if how == "text" else what

    def __repr__(self) -> str:
        state = "running" if not self.finished else "succeeded" if self.ok else "did not succeed"
        return f"<Run of {shown(self.file)}: {state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("it uses a run, which exists only in the script")

    def _repr_svg_(self) -> str:
        from dagman.graph.svg import draw_svg

        dag = self._snapshot().dag
        return draw_svg(dag.graph, [status_of(dag, node).state for node in range(len(dag.graph.names))])

    # Nodes

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self._wiring.nodes}

    def _own(self, node: Node | str) -> tuple[Node, Node, WorkflowPaths]:
        """The top-level node, the node itself (which differs if it lies in a sub-DAG), and the paths of its files."""
        if isinstance(node, Node) and (found := _in_subdags(self._wiring, self._paths, node)):
            return found
        # A notebook may have replaced the node since, and this run still knows the old one.
        own = node if isinstance(node, Node) and self._by_name.get(node.name) is node else self._find(node)
        if self._by_name.get(own.name) is not own:
            raise refusal(f'"{own.name}" was added after this run began', "Run the workflow again.")
        return own, own, self._paths

    def _name(self, node: Node) -> str:
        """A loaded DAG that runs as it is has the nodes in the same order, but spells those of splices with +."""
        return node.name if self._request.options.by_records else self._snapshot().dag.graph.names[node.index]

    def _standing(self, node: Node) -> NodeStatus:
        dag = self._snapshot().dag
        return status_of(dag, dag.graph.index[self._name(node)])

    def _error(self, node: Node) -> NodeError:
        dag, now = self._snapshot().dag, self._standing(node)
        index = dag.graph.index[self._name(node)]
        start = ""
        if now.state == "blocked":
            index, start = _failed_ancestor(dag, index), f'"{node.name}" did not run, because '
            if index not in dag.failures:
                return NodeError(f'{start}"{dag.graph.names[index]}" failed')
        elif now.state != "failed":
            return NodeError(
                printable(
                    f'"{node.name}" did not finish: {self._in_python(now.reason) or "its manager is gone"}'
                )
            )
        own = dag.graph.names[index] if start else node.name, dag.failures[index]
        name, failure = next(iter(dag.inner_failures.get(index, ())), own)
        lines = [
            f'{start}"{name}" failed: {self._in_python(failure.reason)}',
            *(f"  | {line}" for line in failure.stderr.splitlines()),
        ]
        return NodeError("\n".join(map(printable, lines)))

    def _in_python(self, reason: str) -> str:
        return in_python(reason, is_built=self._request.options.by_records)

    # Files

    def _stream(self, node: Node | str, which: int) -> str:
        own, inner, paths = self._own(node)
        path = self._snapshot().streams.get(self._name(own), ("", ""))[which]
        path = path or os.path.join(self._request.folder, paths.log(inner, ("out", "err")[which]))
        with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
        return ""

    def _outcome(self, node: Node, path: str) -> Any:
        try:
            return read_outcome(io.BytesIO(self._bytes(node, path)), script_classes)
        except NewerFormat as error:
            raise NodeError(f'the value of "{node.name}" cannot be read: {error}. Upgrade dagman.') from None
        except NodeError:
            raise
        except Exception as error:
            file = shown(os.path.join(self._request.folder, path))
            hint = f"If {file} is damaged, delete it and run the workflow again."
            raise NodeError(f'the value of "{node.name}" cannot be read: {error}. {hint}') from error

    def _has(self, path: str) -> bool:
        """Whether this run's version of the file is at hand."""
        if path in self._kept:
            return True
        stamp = _status_of_file(os.path.join(self._request.folder, path))
        if stamp is None or not self._ended_ns:
            return stamp is not None
        # The clock may have been set back, so times count only once a later run has begun, and seems later.
        journal = _status_of_file(self._run_folder.journal)
        if journal and journal.st_ctime_ns <= self._ended_ns:
            return journal.st_size == self._snapshot().length
        return min(stamp.st_mtime_ns, stamp.st_ctime_ns) <= self._ended_ns

    def _bytes(self, node: Node, path: str) -> bytes:
        if not self._has(path):
            hint = (
                "Ask the latest run, or run the workflow again. A function also leaves no value if it ends its"
                " process, as os._exit and Fortran's STOP do."
            )
            raise NodeError(f'the value of "{node.name}", in {path}, has been deleted or replaced. {hint}')
        if path in self._kept:
            return self._kept[path]
        with open(os.path.join(self._request.folder, path), "rb", buffering=0) as file:
            return file.read()

    def _conclude(self) -> None:
        self._snapshot()
        self._ended_ns = os.stat(self._run_folder.journal).st_ctime_ns

    def _keep_values(self) -> None:
        _runs.discard(self)
        paths = filter(self._has, _value_files(self._wiring, self._paths))
        room = _KEPT_BYTES
        for size, path in sorted((Path(self._request.folder, path).stat().st_size, path) for path in paths):
            if (room := room - size) >= 0:
                self._kept[path] = Path(self._request.folder, path).read_bytes()

    # The journal

    def _snapshot(self) -> Snapshot:
        folder = self._run_folder
        if self._latest and (self._ended_ns or self._latest.length == os.path.getsize(folder.journal)):
            return self._latest
        found = survey(folder.journal)
        run = found.last_run
        if run is None or self._run_id not in (None, run.started.run_id):
            raise DagmanError(f"error: {shown(self.file)} has been run again since. Ask that run.")
        snapshot = Snapshot(self._planned)
        listener = snapshot.note if self._run_id else None  # else the journal's last run is an earlier one
        # A sub-DAG that has failed is read too, for the sake of the nodes that failed inside it.
        run = run._replace(closed_dags={dag: each for dag, each in run.closed_dags.items() if not each.code})
        engine = replay(folder, run, loader_for(run), on_damage=lambda _: None, listener=listener).engine
        assert engine.root
        snapshot.length, snapshot.dag = found.sound_length, engine.root
        snapshot.code = engine.closed.code if engine.closed else None
        self._latest = snapshot
        return snapshot

    def _watch(self, manager: "subprocess.Popen[bytes]", deadline: float, quiet: bool) -> None:
        from dagman.api.display import display_for

        display = None if quiet else display_for(self._request.options)
        watcher = display or Watcher()
        watcher.began(read_status(self._run_folder))
        try:
            while manager.poll() is None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(f"{shown(self.file)} is still running")
                with suppress(subprocess.TimeoutExpired):
                    manager.wait(min(left, _REFRESH_SECONDS))
                if display:
                    display.refreshed(read_status(self._run_folder))
            watcher.ended(read_status(self._run_folder))
        finally:
            if display:
                display.close()


def preserve_earlier_runs(dag_file: str) -> None:
    """The next run writes to the same files, and must not change what those that are still in use tell."""
    for run in list(_runs):
        if run.file == dag_file and run.finished:
            with suppress(DagmanError, OSError):  # another process has run it since, or deleted it
                run.wait(quiet=True)._keep_values()


def _status_of_file(path: str) -> os.stat_result | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # opening makes NFS ask its server
        return os.fstat(file.fileno())
    return None


def _in_subdags(
    wiring: Wiring, paths: WorkflowPaths, wanted: Node
) -> tuple[Node, Node, WorkflowPaths] | None:
    found = []
    for node, inner in wiring.subdags:
        if copy := inner.contents.copies.get(wanted):
            found.append((node, copy, paths.inner(node)))
        elif deeper := _in_subdags(inner, paths.inner(node), wanted):
            found.append((node, *deeper[1:]))
    if len(found) > 1:
        raise refusal(f'"{wanted.name}" is in several sub-DAGs', "Give each sub-DAG a workflow of its own.")
    return found[0] if found else None


def _value_files(wiring: Wiring, paths: WorkflowPaths) -> list[str]:
    files = [what for how, what in map(paths.value, wiring.nodes) if how != "constant"]
    for node, inner in wiring.subdags:
        files += _value_files(inner, paths.inner(node))
    return files


def _failed_ancestor(dag: DagState, node: int) -> int:
    unseen, seen = [node], {node}
    while unseen and (node := unseen.pop()) not in dag.failures:
        parents = set(dag.graph.parents(node)) - seen
        seen |= parents
        unseen += parents
    return node
