"""condor_rm, condor_hold and condor_release."""

import sys
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from dagman.common.problems import InvalidInput, Problem
from dagman.common.users import own_name
from dagman.engine.state.dag import HELD, REMOVED
from dagman.run.steering.inbox import Command, Selection
from dagman.stand_ins.flags import NO_SCHEDD, Given, ToolFlag, expression, read_flags
from dagman.stand_ins.jobs.choosing import Choice, job_id
from dagman.stand_ins.jobs.records import JobRecord
from dagman.stand_ins.jobs.runs import jobs_in_queue
from dagman.stand_ins.jobs.steering import send

_FLAGS = (
    ToolFlag("constraint", 1, 1),
    ToolFlag("all", 1),
    ToolFlag("reason", 1, 1),
    ToolFlag(
        "forcex",
        1,
        refusal='A removed job leaves once its backend has ended it. "dag status" says why it waits.',
    ),
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("name", "pool")),
)


class _Tool(NamedTuple):
    name: str
    verb: Literal["remove jobs", "hold jobs", "release jobs"]
    done: str
    suits: Callable[[JobRecord], bool]
    unsuited: str


def remove(words: list[str]) -> int:
    return _act(_Tool("condor_rm", "remove jobs", "marked for removal", lambda _: True, "not found"), words)


def hold(words: list[str]) -> int:
    def suits(job: JobRecord) -> bool:
        return job.status not in (HELD, REMOVED)

    return _act(_Tool("condor_hold", "hold jobs", "held", suits, "already held"), words)


def release(words: list[str]) -> int:
    def suits(job: JobRecord) -> bool:
        return job.status == HELD

    return _act(_Tool("condor_release", "release jobs", "released", suits, "not held to be released"), words)


def _act(tool: _Tool, words: list[str]) -> int:
    """Each id, owner and constraint stands by itself, and has its own line in the answer."""
    given = list(read_flags(tool.name, _FLAGS, words))
    reason = next((each.value for each in given if each.name == "reason"), f"via {tool.name}")
    if not (requests := [(each, _choice(each)) for each in _requests(given)]):
        raise InvalidInput(
            Problem("no job is named", hint="Give CLUSTER, CLUSTER.PROCESS, -constraint or -all.")
        )
    every_job = jobs_in_queue()
    matches = [choice.of(every_job) for _, choice in requests]
    suited = dict.fromkeys(job for jobs in matches for job in jobs if tool.suits(job))
    reached = send(Command(tool.verb, Selection(reason=f"{reason} (by user {own_name()})")), suited)
    code = 0
    for (request, _), jobs in zip(requests, matches, strict=True):
        has_acted = not reached.isdisjoint(jobs)
        named = None if request.name else job_id(request.value)
        # As under HTCondor, held ones count here.
        if tool.name == "condor_hold" and named and named[1] is None:
            has_acted |= any(job.status == HELD for job in jobs)
        if has_acted:
            print(_success(tool, request))
        else:
            print(f"\n{_failure(tool, request, jobs)}", file=sys.stderr)
            code = 1
    return code


def _requests(given: Sequence[Given]) -> list[Given]:
    """As under HTCondor: single jobs come first, and several clusters make one constraint."""
    named = {each: None if each.name else job_id(each.value) for each in given if each.name != "reason"}
    clusters = {each: found[0] for each, found in named.items() if found and found[1] is None}
    jobs = [each for each, found in named.items() if found and each not in clusters]
    others = [each for each, found in named.items() if not found]
    if len(clusters) < 2:
        return [*jobs, *clusters, *others]
    constraint = " || ".join(f"ClusterId == {cluster}" for cluster in clusters.values())
    return [*jobs, Given("constraint", (constraint,)), *others]


def _choice(request: Given) -> Choice:
    choice = Choice()
    if request.name == "constraint":
        choice.constraints.append(expression(request.value))
    elif not request.name:
        choice.add_word(request.value)
    return choice


def _which(request: Given) -> str:
    """Empty for a single job."""
    if request.name:
        return "jobs" if request.name == "all" else f"jobs matching constraint ({request.value})"
    if (named := job_id(request.value)) is None:
        return f'jobs of user "{request.value}"'
    return f"jobs in cluster {named[0]}" if named[1] is None else ""


def _success(tool: _Tool, request: Given) -> str:
    which = _which(request)
    return f"All {which} have been {tool.done}" if which else f"Job {request.value} {tool.done}"


def _failure(tool: _Tool, request: Given, jobs: Sequence[JobRecord]) -> str:
    if which := _which(request):
        return f"Couldn't find/{tool.verb.split()[0]} all {which}"
    return f"Job {request.value} {tool.unsuited if jobs and not tool.suits(jobs[0]) else 'not found'}"
