"""How much each step will write: as it declares, as it did before, or as the largest of like nodes did."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from dagman.disk.budget import divided, lasting_of
from dagman.disk.model import PlanStep, Sizes, StepProgress, TemporaryFile, Workspace
from dagman.disk.steps import RunSteps
from dagman.graph.folding import likeness

_STAGE_NAME = re.compile(r"[^\W\d_]+(?=[\d_.+-])")
# Raising a kind's size costs a pass over its nodes. One that keeps growing, as with sorted inputs, gets a margin.
_MOST_EXACT_RAISES = 20
_MARGIN = 1.1


class SizeEstimates:
    def __init__(self, workspace: Workspace, *, by_like_nodes: bool = True) -> None:
        self._workspace, self._by_like_nodes = workspace, by_like_nodes
        self._of_kind: dict[object, Sizes] = {}
        self._raises: Counter[object] = Counter()
        self._outgrown: set[object] = set()  # kinds of which a node has written more than in an earlier run
        self._earlier: dict[str, Sizes | None] = {}
        self._of_sources: dict[str, int] = {}
        self._members: dict[object, list[PlanStep]] = {}

    def assign(self, steps: RunSteps) -> None:
        """Give the steps and their files their sizes, before there is a budget."""
        writers = [step for step in steps.by_name.values() if _writes(step)]
        named_alike = Counter(likeness(step.name) for step in writers)
        self._members = {}
        self._ask_for_earlier(steps)
        for step in writers:
            step.kind = _kind_of(step, steps.stage[step], is_numbered=named_alike[likeness(step.name)] > 1)
            self._members.setdefault(step.kind, []).append(step)
            if step.says.size is None and (earlier := self._earlier[step.name]):
                self._of_kind[step.kind] = _larger(self._of_kind.get(step.kind, earlier), earlier)
        for step in writers:
            self._assign(step)

    def of(self, step: PlanStep) -> Sizes | None:
        if (size := self._of_sources.get(step.name, step.says.size)) is not None:
            return Sizes(undivided=size)
        earlier = None if step.kind in self._outgrown else self._earlier.get(step.name)
        return earlier or (self._of_kind.get(step.kind) if self._by_like_nodes else None)

    def look_at_sources(self, step: PlanStep) -> Sizes | None:
        """Of a transfer whose source an earlier node has made."""
        if (size := self._workspace.size_of_sources(step.name)) is None:
            return None
        self._of_sources[step.name] = size
        return self.of(step)

    def learn(self, step: PlanStep) -> Iterator[tuple[PlanStep, Sizes]]:
        """From a step that has just succeeded. Yields those that are still to run and now have another size."""
        if step.kind is None or step.says.size is not None:
            return
        if (made := self._workspace.sizes_made(step)) is None:
            return
        kind, known, earlier = step.kind, self._of_kind.get(step.kind), self._earlier.get(step.name)
        has_outgrown = kind not in self._outgrown and earlier and made.total > earlier.total * _MARGIN
        self._earlier[step.name] = made
        larger = _larger(known or made, made)
        if larger == known and not has_outgrown:
            return
        self._outgrown.update([kind] if has_outgrown else [])
        self._raises[kind] += 1
        self._of_kind[kind] = _with_margin(larger) if self._raises[kind] > _MOST_EXACT_RAISES else larger
        for each in self._members[kind]:
            if each.progress is StepProgress.TO_RUN and (sizes := self.of(each)):
                yield each, sizes

    def _ask_for_earlier(self, steps: RunSteps) -> None:
        """What a step wrote before says little once one that it comes after has changed."""
        changed: set[PlanStep] = set()
        for step in steps.all:
            is_ahead = step.progress is not StepProgress.DONE
            is_after_changed = is_ahead and not changed.isdisjoint(step.parents)
            if _writes(step) and step.name not in self._earlier:
                self._earlier[step.name] = None if is_after_changed else self._workspace.earlier_sizes(step)
            if is_after_changed or (is_ahead and _writes(step) and not self._earlier[step.name]):
                changed.add(step)

    def _assign(self, step: PlanStep) -> None:
        if len(step.files) > 1:
            step.undivided = TemporaryFile("", step)
        if step.progress in (StepProgress.TO_RUN, StepProgress.ADMITTED):
            sizes = self.of(step)
            step.is_size_unknown, sizes = sizes is None, sizes or Sizes()
            step.lasting = lasting_of(step, sizes)
            for file, size in zip(step.claims, divided(step, sizes), strict=True):
                file.size, file.takes_room = size, step.progress is StepProgress.ADMITTED
        for file in step.files if step.progress is not StepProgress.ADMITTED else ():
            if (there := self._workspace.size_now(file.key)) is not None:
                file.size = max(file.size, there)
                file.takes_room = bool(there) or step.progress is StepProgress.DONE


def _writes(step: PlanStep) -> bool:
    says = step.says
    return says.is_unreadable or (not step.is_subdag and bool(says.temporary or says.outputs or says.size))


def _kind_of(step: PlanStep, stage: tuple[int, object], *, is_numbered: bool) -> object:
    """Like nodes have names that differ only in numbers. Failing that, they have the same first word, level, submit
    file and kinds of outputs, as have align_north and align_south."""
    if is_numbered:
        return likeness(step.name)
    path, _, own_name = step.name.rpartition("/")
    word = _STAGE_NAME.match(own_name.rpartition("+")[2])
    endings = [os.path.splitext(key)[1] for key in (*step.says.temporary, "", *step.says.outputs)]
    return likeness(path), word[0] if word else stage[1] or own_name, stage, *endings


def _larger(one: Sizes, other: Sizes) -> Sizes:
    lasting = max(one.lasting, other.lasting)
    if len(one.temporary) == len(other.temporary) and not (one.undivided or other.undivided):
        return Sizes(tuple(map(max, one.temporary, other.temporary)), 0, lasting)
    return Sizes((), max(one.total - one.lasting, other.total - other.lasting), lasting)


def _with_margin(sizes: Sizes) -> Sizes:
    temporary = tuple(int(size * _MARGIN) for size in sizes.temporary)
    return Sizes(temporary, int(sizes.undivided * _MARGIN), int(sizes.lasting * _MARGIN))
