"""How a finished node differs from its record."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, get_args

from dagman.common.problems import InvalidInput
from dagman.engine.state.dag import DagState
from dagman.results.files.listings import within
from dagman.results.files.remote import (
    as_it_was_read,
    is_fetched_by_plug_in,
    is_same_version,
    shown_key,
    was_launched_unasked,
)
from dagman.results.files.stamps import is_sampled
from dagman.results.nodes.observing import Observer
from dagman.results.nodes.work import NodeWork
from dagman.results.programs.command_words import is_source_code
from dagman.results.records.history import History
from dagman.results.records.record import (
    ABSENT,
    NO_FILES,
    NOT_ASKED,
    TICK_NS,
    Result,
    Stamp,
    Stamps,
    is_remote,
    parts_of,
)
from dagman.results.records.salts import NO_SALT

# work: its parameters, inputs, outputs or parents. unchecked: a remote file that cannot be asked about.
# unknown: nothing can tell, at any time, as of a file that the job's own plug-in fetches.
# older program: its program changed before a rescue run, which went on with the result.
ChangeKind = Literal["work", "unchecked", "program", "unknown", "older program"]
GRAVITY: tuple[ChangeKind, ...] = get_args(ChangeKind)  # the gravest first
# Large inputs that were copied or got another mode, by key, size and time. A swap after that shows only if the
# journal has them as they are now.
RenewedStamps = dict[tuple[str, int, int], Stamp]
UNREADABLE = "its description cannot be read"
NO_JOBS = "command=none"  # the parameters of a node whose `queue` line matches nothing since it ran
_NEEDS_CLOSER_LOOK = frozenset(("reads_more", "has_remote_files", "has_older_program"))
_MOST_REMEMBERED = 10_000


class NodeChange(NamedTuple):
    kind: ChangeKind
    why: str
    would_fail: bool = False  # for want of a file, or of a description that can be read


def graver(first: NodeChange | None, second: NodeChange | None) -> NodeChange | None:
    return min(filter(None, (first, second)), key=lambda each: GRAVITY.index(each.kind), default=None)


class Comparer:
    def __init__(self, observer: Observer, history: History, renewed: RenewedStamps) -> None:
        self._observer, self._history = observer, history
        self._stamper, self._remote = observer.stamper, observer.remote
        self._shared: dict[tuple[str, Stamp], bool] = {}  # submit files and programs serve many nodes
        # By field of a record: the shared files that were last seen to be so.
        self._untouched: dict[str, Any] = {}
        self._made: set[int] | None = None  # a hash for each output of all nodes, once one is needed
        self._renewed = renewed

    def look_afresh(self) -> None:
        self._shared.clear()
        self._untouched.clear()

    def is_untouched(self, dag: DagState, node: int, stored: Any) -> bool:
        """The usual answer, in half the time that `change` takes to give it. False means only that it is not sure."""
        if not (stored and _NEEDS_CLOSER_LOOK.isdisjoint(stored)):
            return False
        are_untouched = self._stamper.are_untouched
        for field in ("description", "programs"):
            if (files := stored.get(field)) and files != self._untouched.get(field):
                if not are_untouched(files):
                    return False
                self._untouched[field] = files
        return (
            self._observer.reader.lines(dag, node)[0] == stored.get("lines")
            and are_untouched(stored.get("inputs", NO_FILES))
            and are_untouched(stored.get("outputs", NO_FILES))
        )

    def change(self, dag: DagState, node: int, result: Result, since: float) -> NodeChange | None:
        """Apart from its parents and remote files. A folder is not walked again if it was after `since`."""
        spec, name = dag.specs[node], dag.path + dag.graph.names[node]
        if spec.noop and not (spec.pre or spec.post):
            return None  # which is how DAGMan's users switch finished work off
        if why := self.other_parameters(dag, node, result):
            return NodeChange("work", why, would_fail=why == UNREADABLE)
        unknown = [key for key in result.perhaps_written if self._changed_last_in_a_run(key, result)]
        for key, then in result.inputs.items():
            if "://" not in key and not (
                key in unknown or self._is_as(key, then, since) or self._is_only_remade(name, key, then)
            ):
                return self._of_file("work", "input", key)
        if why := self._other_outputs(result, since) or self._replaced_in_its_absence(dag, node, result):
            return NodeChange("work", why)
        for key, then in result.programs.items():
            is_as_then = self._is_shared_as(key, then) or self._is_only_remade(name, key, then)
            if not (is_as_then or key in unknown or self._is_uninstalled(dag, node, result, key)):
                return self._of_file("program", "program", key)
        if unknown:
            return NodeChange("unknown", f"{unknown[0]} changed while it ran, by its job or by you")
        if result.reads_more and not self._observer.salts.named(result.salt):
            return NodeChange("unknown", f"its command cannot be checked, since {_lack_of(result.salt)}")
        return NodeChange("older program", "it ran an older program") if result.has_older_program else None

    def _changed_last_in_a_run(self, key: str, result: Result) -> bool:
        then, now = result.programs.get(key) or result.inputs.get(key), self._stamper.glance(key)
        return bool(
            then and self._history.was_running(now.modified_ns / 1e9) and not self._is_as(key, then, 0)
        )

    def _is_only_remade(self, reader: str, key: str, then: Stamp) -> bool:
        """Whether a folder or a pattern differs only in that some of its temporary files are back, and are the same."""
        history = self._history
        if not history.temporary or not ("*" in key or self._stamper.is_folder(key)):
            return False
        there = dict(self._stamper.files_in(key))
        if history.temporary.isdisjoint(there):
            return False
        size, began, result_of = 0, history.began(reader), lru_cache(1)(history.result)
        for each in filter(history.temporary.__contains__, within(key, self._output_keys)):
            maker, found = self._makers[each], there.pop(each, None)
            made = (result_of(maker) or Result()).outputs.get(each, ABSENT)
            if found and (found.st_size, found.st_mtime_ns) != made[:2]:
                return False
            if maker not in history.absences:
                if history.differed(maker) > began:
                    return False
                size += max(made.size, 0)
            elif found:
                return False
        are_others_older = all(found.st_ctime_ns <= then.changed_ns for found in there.values())
        return are_others_older and size + sum(found.st_size for found in there.values()) == then.size

    @cached_property
    def _makers(self) -> dict[str, str]:
        """By output: the node that made it last."""
        history = self._history
        results = ((name, history.result(name)) for name in sorted(history.names(), key=history.ended))
        return {key: name for name, result in results if result for key in result.outputs}

    @cached_property
    def _output_keys(self) -> list[str]:
        return sorted(self._makers)

    def _is_uninstalled(self, dag: DagState, node: int, result: Result, key: str) -> bool:
        """Whether it was found on PATH, in an environment that has been moved or deleted. That spoils no result."""
        if os.path.basename(os.path.dirname(key)) != "bin" or "*" in key or self._stamper.exists(key):
            return False
        try:
            work = self._observer.work_as_then(dag, node, result.numbers)
        except InvalidInput:
            return False
        return key not in (*work.programs, *self._observer.named(work))

    def change_of_final(self, dag: DagState, node: int, result: Result) -> str:
        """Only of its parameters and code, since it mostly reads what the run goes on writing after it."""
        code = (key for key in result.programs if is_source_code(key))
        edited = next((key for key in code if not self._is_shared_as(key, result.programs[key])), None)
        return self.other_parameters(dag, node, result) or (
            self._of_file("program", "program", edited).why if edited else ""
        )

    def ask_about(self, results: Iterable[Result]) -> None:
        self._remote.ask(key for result in results for key in _remote_keys(result))

    def remote_change(self, result: Result) -> NodeChange | None:
        """Call `ask_about` first."""
        unchecked = None
        for role, stamps in (("input", result.inputs), ("output", result.outputs)):
            for key, then in stamps.items():
                if not is_remote(key):
                    continue
                now, shown = self._remote.answers.get(key, "its URL is not known"), shown_key(key)
                known = [then, *self._history.later_stamps(key, then)]
                if is_fetched_by_plug_in(key):
                    why = f"its input {shown} cannot be checked, since its own plug-in fetches it"
                    unchecked = unchecked or NodeChange("unknown", why)
                elif isinstance(now, str):
                    unchecked = NodeChange("unchecked", f"its {role} {shown} cannot be checked: {now}")
                elif now == ABSENT and ABSENT not in known:
                    return NodeChange("work", f"its {role} {shown} is gone")
                elif (
                    role == "input"
                    and now != ABSENT
                    and not any(is_same_version(now, each) for each in known)
                ):
                    if known[-1].size != NOT_ASKED or as_it_was_read(now, then) != now:
                        return NodeChange("work", f"its input {shown} changed")
                    if not now.modified_ns:
                        unchecked = NodeChange(
                            "unchecked", f"its input {shown} cannot be checked: no ETag was recorded"
                        )
                if now != ABSENT and was_launched_unasked(known):
                    why = (
                        f"its input {shown} cannot be checked, since its server was not asked before the job"
                    )
                    unchecked = unchecked or NodeChange("unknown", why)
        return unchecked

    def other_parameters(self, dag: DagState, node: int, result: Result) -> str:
        has_same_lines = self._observer.reader.lines(dag, node)[0] == result.lines
        if (
            has_same_lines
            and not (result.reads_more or result.has_remote_files)
            and self.has_same_description(result)
        ):
            return ""
        then = parts_of(result.parameters)
        is_own_text = has_same_lines and self.was_rewritten(result.description)
        salt = self._observer.salts.named(result.salt)
        try:
            work = self._observer.work_as_then(dag, node, result.numbers, salt or NO_SALT)
        except InvalidInput:
            is_gone = not all(map(self._stamper.exists, result.description))
            if has_same_lines and (
                is_own_text or is_gone or result.parameters == NO_JOBS or not result.parameters
            ):
                return ""
            return UNREADABLE
        if salt is None:
            is_as_then = is_own_text or (has_same_lines and self.has_same_description(result))
            return "" if is_as_then else f"its description may have changed, and {_lack_of(result.salt)}"
        # Nothing is known of the job of a node that its PRE script skipped, and none is left of a NOOP node's.
        only_scripts = then.keys() <= {"scripts"} or dag.specs[node].noop
        names = ["scripts"] if only_scripts else list(work.parameters | then)
        changed = [name for name in names if then.get(name) != work.parameters.get(name)]
        if is_own_text or (only_scripts and not changed):
            return ""
        if "noop" in changed:
            return "it is no longer NOOP"
        if changed == ["inputs"]:
            return _other_inputs(work, result)
        if changed:
            return f"its {' and '.join(name for name in changed if name != 'inputs')} changed"
        missing = (
            key
            for key, is_due in work.outputs.items()
            if is_due and key not in result.outputs and not self._stamper.exists(key)
        )
        return next((f"its output {shown_key(key)} is not there" for key in missing), "")

    def has_same_description(self, result: Result) -> bool:
        return all(map(self._is_shared_as, result.description, result.description.values()))

    def was_rewritten(self, description: Stamps) -> bool:
        """Whether the run itself has since written another text under that name, or deleted it."""
        return any(
            self._stamper.is_as(key, self._stamper.glance(key), later)
            for key, then in description.items()
            for later in self._history.later_stamps(key, then)
            if not (later.digest and later.digest == then.digest)
        )

    def _other_outputs(self, result: Result, since: float) -> str:
        for key, then in result.outputs.items():
            if then.size < 0:  # a folder, a remote file, or one that it did not make
                now = then if "://" in key or self._stamper.exists(key) else ABSENT
            else:
                now = self._stamper.glance(key, since)
            if now[:2] == then[:2] or then == ABSENT:
                continue
            later = self._history.later_stamps(key, then)
            if now == ABSENT and ABSENT not in later:
                return f"its output {key} is gone"
            if not any(now[:2] == each[:2] for each in later) and self._is_made_by_other(key, now, then):
                return f"its output {key} was replaced by another node"
        return ""

    def _replaced_in_its_absence(self, dag: DagState, node: int, result: Result) -> str:
        """Few nodes declare all that they write, so times tell whether a run without this one wrote a file."""
        if not (absences := self._history.absences.get(name := dag.path + dag.graph.names[node])):
            return ""
        try:
            work = self._observer.work_as_then(dag, node, result.numbers)
        except InvalidInput:
            return ""
        times = self._history.times(name)
        ended_ns = times[1] * 1e9 if times else 0
        logs = {*work.written}.difference(work.stdout)  # which nodes often share
        others = {*logs, *result.inputs, *result.programs}
        for key in (*result.outputs, *self._observer.written(work), *self._observer.named(work)):
            if key in others or not (now := self._stamper.stamp_of_file(key)):
                continue
            if key in result.outputs and self._stamper.is_as(key, now, result.outputs[key]):
                continue
            if now.changed_ns > ended_ns and any(
                each.time * 1e9 - TICK_NS <= at <= each.end_time * 1e9
                for each in absences
                for at in (now.modified_ns, now.changed_ns)
            ):
                return f"its output {key} was replaced by another node"
        return ""

    def _is_made_by_other(self, key: str, now: Stamp, then: Stamp) -> bool:
        """As happens while its node is out of the DAG. An output that was edited by hand stays its node's."""
        if self._made is None:
            results = map(self._history.result, self._history.names())
            self._made = {
                hash((key, stamp[:2])) for each in results if each for key, stamp in each.outputs.items()
            }
        return hash((key, now[:2])) in self._made and not self._stamper.is_as(key, now, then)

    def _is_as(self, key: str, then: Stamp, since: float) -> bool:
        stamper, history = self._stamper, self._history
        now = stamper.glance(key, since)
        if stamper.is_untouched(key, now, then):
            return True
        for known in history.valid_stamps(key, then):
            if stamper.is_same_input(key, now, known, history.was_running):
                if is_sampled(known) and not stamper.is_untouched(key, now, known):
                    self._renewed[key, *known[:2]] = stamper.stamp_of_input(key, 0)
                return True
        return False

    def _is_shared_as(self, key: str, then: Stamp) -> bool:
        if (answer := self._shared.get((key, then))) is None:
            if len(self._shared) >= _MOST_REMEMBERED:
                self._shared.clear()
            answer = self._shared[key, then] = self._is_as(key, then, 0)
        return answer

    def _of_file(self, kind: ChangeKind, role: str, key: str) -> NodeChange:
        is_gone = self._stamper.glance(key, 0) == ABSENT
        return NodeChange(kind, f"its {role} {key} {'is gone' if is_gone else 'changed'}", would_fail=is_gone)


def _lack_of(salt: str) -> str:
    return f"you cannot read {salt} in the run's folder"


def _remote_keys(result: Result) -> Iterator[str]:
    return (key for stamps in (result.inputs, result.outputs) for key in stamps if "://" in key)


def _other_inputs(work: NodeWork, result: Result) -> str:
    if new := [key for key in work.inputs if key not in result.inputs]:
        return f"it has a new input, {shown_key(new[0])}"
    dropped = [key for key in result.inputs if key not in work.inputs]
    return f"{shown_key(dropped[0])} is no longer its input" if dropped else "its inputs changed"
