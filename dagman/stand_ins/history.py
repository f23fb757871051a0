"""condor_history."""

import gc
import sys
from operator import attrgetter

from dagman.stand_ins import printing
from dagman.stand_ins.flags import NO_SCHEDD, ToolFlag, expression, read_flags, whole_number
from dagman.stand_ins.jobs import tables
from dagman.stand_ins.jobs.choosing import Choice
from dagman.stand_ins.jobs.records import JobRecord
from dagman.stand_ins.jobs.runs import ListedRun, may_have, runs_for_history

_FLAGS = (
    ToolFlag("forwards", 4),
    ToolFlag("backwards", 1),
    *printing.FLAGS,
    ToolFlag("constraint", 1, 1),
    ToolFlag("limit", 3, 1),
    ToolFlag("match", 1, 1),
    ToolFlag("completedsince", 3, 1),
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("name", "pool")),
)


def main(words: list[str]) -> int:
    gc.disable()  # it makes an object for each job, and no garbage
    choice, output, limit, is_forwards = Choice(), printing.Output(), None, False
    for given in read_flags("condor_history", _FLAGS, words):
        output.take(given)
        if not given.name:
            choice.add_word(given.value)
        elif given.name == "constraint":
            choice.constraints.append(expression(given.value))
        elif given.name == "completedsince":
            choice.constraints.append(expression(f"EnteredCurrentStatus > ({given.value})"))
        elif given.name in ("limit", "match"):
            limit = whole_number(given)
        elif given.name in ("forwards", "backwards"):
            is_forwards = given.name == "forwards"
    jobs = _newest_first(choice, None if is_forwards else limit)
    jobs = (jobs[::-1] if is_forwards else jobs)[:limit]
    if output.form == "json" and not jobs:
        print("[\n]")
    elif output.form:
        output.print(jobs, tables.JOBS)
    else:
        sys.stdout.writelines(f"{line}\n" for line in tables.past_jobs(jobs))
    return 0


def _newest_first(choice: Choice, enough: int | None) -> list[JobRecord]:
    jobs: list[JobRecord] = []
    for changed, entry in runs_for_history():
        if enough and len(jobs) >= enough and jobs[enough - 1].entered > changed:
            break
        if not may_have(entry, choice.clusters):
            continue
        jobs += choice.of([job for job in reversed(ListedRun(entry, keep_gone=True).listed()) if job.is_gone])
        if enough:
            jobs.sort(key=attrgetter("entered"), reverse=True)
    return sorted(jobs, key=attrgetter("entered"), reverse=True)
