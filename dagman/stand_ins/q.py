"""condor_q."""

import gc
import sys

from dagman.engine.state.dag import HELD, IDLE, RUNNING
from dagman.stand_ins import printing
from dagman.stand_ins.flags import NO_SCHEDD, ToolFlag, expression, read_flags, whole_number
from dagman.stand_ins.jobs import tables
from dagman.stand_ins.jobs.choosing import Choice
from dagman.stand_ins.jobs.runs import jobs_in_queue, run_of

_WHY = '"condor_q -hold" gives the reasons for holds, and "dag why FILE NODE" explains any node of a DAG.'
_FLAGS = (
    *printing.FLAGS,
    ToolFlag("constraint", 1, 1),
    ToolFlag("nobatch", 3),
    ToolFlag("batch", 2),
    ToolFlag("dag", 2),
    ToolFlag("hold", 2),
    ToolFlag("held", 4),
    ToolFlag("run", 1),
    ToolFlag("idle", 2),
    ToolFlag("totals", 3),
    ToolFlag("limit", 3, 1),
    ToolFlag("submitter", 1, 1),
    ToolFlag("allusers", 2),  # these two add nothing, as there are only the user's own runs
    ToolFlag("global", 1),
    *(ToolFlag(name, 2, has_suffix=True, refusal=_WHY) for name in ("analyze", "better-analyze")),
    *(ToolFlag(name, 1, refusal=NO_SCHEDD) for name in ("name", "pool")),
)
_STATES = {"hold": HELD, "held": HELD, "run": RUNNING, "idle": IDLE}


def main(words: list[str]) -> int:
    gc.disable()  # it makes an object for each job, and no garbage
    choice, output, limit, flags = Choice(), printing.Output(), None, set()
    for given in read_flags("condor_q", _FLAGS, words):
        flags.add(given.name)
        output.take(given)
        if given.name in ("", "submitter"):
            choice.add_word(given.value)
        elif given.name == "constraint":
            choice.constraints.append(expression(given.value))
        elif given.name == "limit":
            limit = whole_number(given)
    states = {state for name, state in _STATES.items() if name in flags}
    is_batched = not (output.form or states or "nobatch" in flags)
    every_job = jobs_in_queue(choice.clusters if output.form else ())  # a table has the totals of all
    jobs = choice.of(every_job, with_nodes=is_batched or "dag" in flags)
    jobs = [job for job in jobs if not states or job.status in states][:limit]
    if output.form:
        output.print(jobs, tables.JOBS)
        return 0
    for run in dict.fromkeys(map(run_of, jobs)):
        if run.is_dead:  # The usual table leaves out the DAG's own job, which alone shows as held.
            print(run.warning_of_death(), file=sys.stderr)
    print(tables.banner())
    if "totals" not in flags:
        if HELD in states:
            lines = tables.held_jobs(jobs)
        elif states:
            lines = tables.running_jobs(jobs) if RUNNING in states else tables.idle_jobs(jobs)
        else:
            lines = tables.batches(jobs) if is_batched else tables.each_job(jobs, by_dag="dag" in flags)
        print("\n".join(lines))
        if states - {HELD}:
            return 0
        print()
    print(f"{tables.totals('query', jobs)} \n{tables.totals('all users', every_job)}\n")
    return 0
