"""An order in which the steps could run one at a time, with few temporary files on the disk.

The best order is too costly to find, so a few good ones are compared. The usual ones depend only on the graph and on
declared sizes, and any other is put in the journal. So a run that goes on finds the order that it was keeping to.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from dagman.disk.model import PlanStep, StepProgress
from dagman.disk.readers import FileReaders


class Peak(NamedTuple):
    size: int
    files: int  # the most that are there at once, which tells orders apart while sizes are not known
    step: str  # at which it is reached


class ChosenOrder(NamedTuple):
    order: list[PlanStep]
    peak: Peak
    is_usual: bool  # if not, a later run finds it only in the journal


def choose_order(
    steps: Sequence[PlanStep], readers: FileReaders, limit: int, earlier: Sequence[PlanStep]
) -> ChosenOrder:
    """`earlier` is the last order that was not a usual one. Doomed steps go last if the limit allows, since the
    others then need leave no room for them."""
    usual = [[*filter(_is_ahead, order)] for order in _usual_orders(steps, readers)]
    is_any_doomed = any(step.is_doomed for step in usual[0])
    best = ChosenOrder(*_lowest(usual, readers), is_usual=True)
    if not readers.files or (best.peak.size <= limit and not is_any_doomed):
        return best._replace(order=sorted(best.order, key=lambda step: step.is_doomed))
    others = [[*filter(_is_ahead, order)] for order in _orders_from_here(steps, earlier)]
    if is_any_doomed:
        doomed_last = [sorted(order, key=lambda step: step.is_doomed) for order in (*usual, *others)]
        if (choice := ChosenOrder(*_lowest(doomed_last, readers), is_usual=False)).peak.size <= limit:
            return choice
    other = ChosenOrder(*_lowest(others, readers), is_usual=False)
    return other if other.peak.size < best.peak.size > limit else best


def put_in_order(order: Sequence[PlanStep], readers: FileReaders) -> tuple[list[int], list[int]]:
    """Give steps and files their places. Returns by how much the temporary files grow at each place, in bytes and
    in number."""
    end = len(order)
    for place, step in enumerate(order):
        step.place = place
    for group in readers.groups:
        unfinished = (step for step in group.steps if step.progress is not StepProgress.DONE)
        group.last_place = max((step.place if _is_ahead(step) else end for step in unfinished), default=-1)
    sizes, counts = [0] * (end + 2), [0] * (end + 2)
    for maker in {file.maker: None for file in readers.files.values()}:
        is_ahead = _is_ahead(maker)
        own_place = maker.place if is_ahead else -1 if maker.progress is StepProgress.DONE else end
        for file in maker.files:
            file.last_place = max([own_place, *(group.last_place for group in file.groups)])
        if maker.undivided:
            maker.undivided.last_place = max(file.last_place for file in maker.files)
        for file in maker.claims:
            if file.takes_room or is_ahead:
                first = 0 if file.takes_room else maker.place
                for changes, amount in ((sizes, file.size), (counts, 1)):
                    changes[first] += amount
                    changes[file.last_place + 1] -= amount
    return sizes[:end], counts[:end]


def _is_ahead(step: PlanStep) -> bool:
    return step.progress in (StepProgress.TO_RUN, StepProgress.ADMITTED) and bool(step.name)


def _lowest(orders: list[list[PlanStep]], readers: FileReaders) -> tuple[list[PlanStep], Peak]:
    return min(((order, _peak(order, readers)) for order in orders), key=lambda each: each[1][:2])


def _peak(order: Sequence[PlanStep], readers: FileReaders) -> Peak:
    sizes, counts = put_in_order(order, readers)
    levels = [level + step.lasting for level, step in zip(accumulate(sizes), order, strict=True)]
    size = max(levels, default=0)
    return Peak(size, max(accumulate(counts), default=0), order[levels.index(size)].name if order else "")


def _usual_orders(steps: Sequence[PlanStep], readers: FileReaders) -> list[Sequence[PlanStep]]:
    if not readers.files:
        return [steps]
    ranks = _ranks(_branch_by_branch(steps))
    return [_with_readers_first(steps, ranks), _newest_first(steps, ranks, ())]


def _orders_from_here(steps: Sequence[PlanStep], earlier: Sequence[PlanStep]) -> Iterator[Sequence[PlanStep]]:
    done = sorted((step for step in steps if step.progress is StepProgress.DONE), key=_bytes_there)
    yield _newest_first(steps, _ranks(_branch_by_branch(steps)), done)
    if earlier:  # as far as today's graph allows
        listed = set(earlier)
        ranks = _ranks([*(step for step in steps if step not in listed), *earlier])
        yield _by_priority(steps, ranks, lambda _: False)


def _ranks(order: Iterable[PlanStep]) -> dict[PlanStep, int]:
    return {step: rank for rank, step in enumerate(order)}


def _bytes_there(step: PlanStep) -> int:
    return sum(file.size for file in step.files if file.takes_room)


def _branch_by_branch(steps: Sequence[PlanStep]) -> Iterator[PlanStep]:
    """Each step right after the branches that it needs. Of those, the one goes first that needs the most room
    beyond what it leaves behind, which is the best such order for a tree."""
    needs: dict[PlanStep, int] = {}
    leaves: dict[PlanStep, int] = {}
    branches: dict[PlanStep, list[PlanStep]] = {}
    for step in steps:
        branches[step] = sorted(step.parents, key=lambda parent: leaves[parent] - needs[parent])
        left = need = 0
        for parent in branches[step]:
            need, left = max(need, left + needs[parent]), left + leaves[parent]
        size = step.says.size or len(step.files)
        needs[step], leaves[step] = max(need, left + size), size if step.files else 0
    seen: set[PlanStep] = set()
    for last in (step for step in steps if not step.children):
        stack = [(last, iter(branches[last]))]
        while stack:
            if unseen := next((each for each in stack[-1][1] if each not in seen), None):
                seen.add(unseen)
                stack.append((unseen, iter(branches[unseen])))
            else:
                yield stack.pop()[0]


def _with_readers_first(steps: Sequence[PlanStep], ranks: dict[PlanStep, int]) -> list[PlanStep]:
    """By rank, but a step that makes no temporary file goes as soon as it can."""
    return _by_priority(steps, ranks, lambda step: bool(step.files))


def _by_priority(
    steps: Sequence[PlanStep], ranks: dict[PlanStep, int], goes_late: Callable[[PlanStep], bool]
) -> list[PlanStep]:
    by_rank, unmet = [*ranks], {step: len(step.parents) for step in steps}
    ready = [(goes_late(step), ranks[step]) for step in steps if not step.parents]
    heapify(ready)
    order = []
    while ready:
        order.append(step := by_rank[heappop(ready)[1]])
        for child in step.children:
            unmet[child] -= 1
            if not unmet[child]:
                heappush(ready, (goes_late(child), ranks[child]))
    return order


def _newest_first(
    steps: Sequence[PlanStep], ranks: dict[PlanStep, int], done: Sequence[PlanStep]
) -> list[PlanStep]:
    """Always a child of the latest step that has one ready, so that a file with several readers is soon spent.
    The last of those that are `done` counts as the latest."""
    unmet, is_done = {step: len(step.parents) for step in steps}, set(done)
    stack = [step for step in reversed(ranks) if not step.parents and step not in is_done]
    order: list[PlanStep] = []

    def free_children(step: PlanStep) -> None:
        for child in sorted(step.children, key=ranks.__getitem__, reverse=True):
            unmet[child] -= 1
            if not unmet[child] and child not in is_done:
                stack.append(child)

    for step in done:
        free_children(step)
    while stack:
        order.append(step := stack.pop())
        free_children(step)
    return order
