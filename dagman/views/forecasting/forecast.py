"""`dag submit --dry-run`, and the time that a live run has left."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import TypedDict

from dagman.common.problems import Problem
from dagman.common.units import plural, spell_duration
from dagman.engine.facts import Throttled
from dagman.engine.state.dag import RUNNING
from dagman.engine.state.nodes import DONE
from dagman.engine.time_left import is_overdue, is_predictable, seconds_until_delays_end
from dagman.folder.layout import RunFolder, shown, typed
from dagman.graph.folding import likeness
from dagman.journal.attempts import AttemptHistory
from dagman.journal.file import survey
from dagman.journal.past_runs import earlier_durations
from dagman.loading.dags import Loader
from dagman.recovery.kept_flags import as_it_was_run
from dagman.recovery.replay import loader_for, replay
from dagman.results.comparing.assessment import NEW
from dagman.results.planning.plan import STARTS_OVER
from dagman.results.planning.preview import Preview
from dagman.settings import Options
from dagman.views.forecasting.disk import DiskForecast, disk_lines
from dagman.views.forecasting.simulation import HeadStart, Simulation
from dagman.views.replayed import ReplayedRun, replay_for_view
from dagman.views.words import abridged

_NOTICEABLE = 1.05  # a limit binds if the run takes this much longer than its critical path
_MOST_ROWS = 12
_MOST_FAILURES = 5


class Timed(TypedDict):
    node: str
    seconds: float | None


class Forecast(TypedDict):
    file: str
    already_done: int
    would_run: list[Timed]  # with when each would start
    reasons: dict[str, str]  # by node: why it would run
    may_stay: list[str]  # those that are looked at again when their parents are done
    may_have_changed: dict[str, str]  # by node that would not run for it: what nothing can check
    needs_answer: bool  # whether this is what --redo-changed would do, and a submit without it would ask
    would_not_run: int
    would_fail: dict[str, str]
    timed: int  # how many of those that would run have succeeded before
    seconds: float | None
    critical_path: list[Timed]  # with how long each would take
    binding_limit: str | None
    assumed_unlimited: list[str]
    packed: dict[str, int]  # by backend, the jobs that would run in allocations
    disk: DiskForecast | None  # None with neither a limit nor a temporary file


def forecast(options: Options, folder: str) -> tuple[Forecast, list[Problem]]:
    """With the faults of the files that could not be read. Changes nothing on disk."""
    loader = Loader(options, folder)
    run_folder = RunFolder(loader.files[0])
    last = survey(run_folder.journal).last_run
    goes_on = last and not (last.ended or options.force or options.rescue_from or options.load_save)
    if last and goes_on:
        loader = as_it_was_run(options, last)
    loaded, durations = loader.root(), loader.durations
    with closing((preview := Preview(loader)).assessor):
        head_start = _head_start_of_takeover(replay_for_view(run_folder), preview) if goes_on else None
        simulation = Simulation(loader, durations, head_start, preview)
        root = simulation.run(loaded)

    def timed(pairs: list[tuple[str, float]]) -> list[Timed]:
        return [Timed(node=node, seconds=round(each, 3) if durations.seen else None) for node, each in pairs]

    is_limited = simulation.now > _NOTICEABLE * sum(seconds for _, seconds in simulation.critical_path)
    limits = simulation.seconds_full.most_common(1) if is_limited else []
    result = Forecast(
        file=run_folder.dag_file,
        already_done=simulation.already_done,
        would_run=timed(simulation.started),
        reasons=preview.reasons,
        may_stay=[name for name in preview.reasons if name in preview.may_stay],
        may_have_changed=preview.unknown,
        needs_answer=preview.needs_answer,
        would_not_run=root.nodes.size - len(root.services) - root.count(DONE) - root.count_left_out(),
        would_fail={name: failure.reason for name, failure in root.all_failures()},
        timed=sum(name in durations.seen for name, _ in simulation.started),
        seconds=round(simulation.now, 3) if durations.seen else None,
        critical_path=timed(simulation.critical_path),
        binding_limit=limits[0][0] if limits else None,
        assumed_unlimited=sorted(simulation.unbounded),
        packed=dict(simulation.packed),
        disk=simulation.disk.figures if simulation.disk else None,
    )
    return result, list(simulation.problems.values())


def seconds_left(folder: RunFolder) -> float | None:
    """The forecast for the rest of a live run. None until some node has succeeded, and whenever it would mislead."""
    latest: list[AttemptHistory] = []
    replayed = replay_for_view(folder, latest.append)
    if not is_predictable(replayed.engine):
        return None
    durations = earlier_durations(folder, replayed.run)
    for attempt in latest:
        durations.add(attempt)
    head_start = _head_start(replayed)
    if not durations.seen or any(
        is_overdue(seconds, max(durations.of(name).jobs)) for name, seconds in head_start.seconds_run.items()
    ):
        return None
    loader = loader_for(replayed.run)
    simulation = Simulation(loader, durations, head_start)
    simulation.run(loader.root())
    return (
        simulation.now + seconds_until_delays_end(replayed.engine, replayed.now)
        if simulation.engine.closed
        else None
    )


def _head_start(replayed: ReplayedRun) -> HeadStart:
    dags, root = replayed.engine.dags.values(), replayed.root
    limits = {name: each.limit for name, each in root.throttles.items() if each.limit is not None}
    return HeadStart(
        done={dag.path: [dag.graph.names[node] for node in dag.nodes.having(DONE)] for dag in dags},
        failed={dag.path + failure.node for dag in dags for failure in dag.failures.values()},
        seconds_run={
            job.cluster.node_name: replayed.now - job.started
            for job in replayed.engine.jobs.live.values()
            if job.status == RUNNING and job.cluster.node not in job.cluster.dag.services
        },
        limits=Throttled(0, 0, root.max_jobs, limits) if replayed.alive else None,
    )


def _head_start_of_takeover(replayed: ReplayedRun, preview: Preview) -> HeadStart:
    head_start = _head_start(replayed)
    if replayed.alive:
        return head_start
    # A view has the DAG as it ran.
    today = replay(replayed.folder, replayed.run, preview.assessor.loader).engine
    still_done = preview.crashed(list(today.dags.values()), replayed.run.started.time)
    return head_start._replace(done={**head_start.done, **still_done})


def forecast_lines(result: Forecast) -> Iterator[str]:
    names = [each["node"] for each in result["would_run"]]
    done = f", and {result['already_done']:,} are done already" if result["already_done"] else ""
    yield f"{shown(result['file'])}: {plural(len(names), 'node')} would run{done}. Nothing was started."
    reasons = {
        name: why for name in names if (why := result["reasons"].get(name, NEW)) not in (NEW, STARTS_OVER)
    }
    yield from _what_would_run(names, reasons if not reasons else dict.fromkeys(names, NEW) | reasons)
    if may_stay := len(result["may_stay"]):
        yield f"{may_stay:,} of them may stay done, if what they read comes out the same."
    for name, why in list(result["may_have_changed"].items())[:_MOST_ROWS]:
        yield f"{name} would run with --redo-changed: {why}."
    if result["needs_answer"]:
        yield "That is with --redo-changed. Without it or --keep-finished, you would be asked."
    for name, reason in list(result["would_fail"].items())[:_MOST_FAILURES]:
        yield f"{name} would fail: {reason}."
    disk = result["disk"]
    if result["would_not_run"] and not (disk and disk["limit"] and disk["least"] > disk["limit"]):
        check = f"dag check {typed(result['file'])}"
        yield f'{plural(result["would_not_run"], "node")} could not finish. See "{check}" and the MAXJOBS lines.'
    if not names:
        yield from disk_lines(disk) if disk and result["would_not_run"] else ()
        return
    yield ""
    path, seconds = result["critical_path"], result["seconds"]
    if seconds is None:
        yield "Time:           not known until a node has run once. Below, all count as equally long."
    else:
        guessed = len(names) - result["timed"]
        rest = f"; {guessed:,} have not run yet, and count as like nodes do" if guessed else ""
        yield f"Time:           about {spell_duration(seconds)}, by earlier runs{rest}"
    if path:
        length = "" if seconds is None else f", {spell_duration(sum(each['seconds'] or 0 for each in path))}"
        chain = " > ".join(abridged([each["node"] for each in path], 7))
        yield f"Critical path:  {plural(len(path), 'node')}{length}: {chain}"
    yield f"Limited by:     {result['binding_limit'] or 'the critical path: higher limits would not help'}"
    yield from disk_lines(disk) if disk else ()
    for backend, count in result["packed"].items():
        yield f"Packed:         {plural(count, 'job')}, into allocations on {backend}. Time in its queue comes on top."
    for backend in result["assumed_unlimited"]:
        yield f"This assumes that {backend} has room for every job. Time in its queue comes on top."


def _what_would_run(names: list[str], reasons: dict[str, str]) -> Iterator[str]:
    """`reasons` is empty for a first run."""
    if reasons:
        yield from (
            f"  {row}" for row in abridged([f"{name}: {reasons[name]}" for name in names], 2 * _MOST_ROWS)
        )
        return
    if len(names) <= _MOST_ROWS:
        yield from (f"  {name}" for name in names)
        return
    groups = Counter(map(likeness, names))
    examples = dict(zip(map(likeness, names), names, strict=True))
    rows = [f"{like} ({size:,})" if size > 1 else examples[like] for like, size in groups.items()]
    yield from (f"  {row}" for row in abridged(rows, _MOST_ROWS))
