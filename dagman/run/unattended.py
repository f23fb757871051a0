"""Commands to a run that has no manager: one that crashed, or one that has ended."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

from dagman.common.problems import DagmanError, InvalidInput
from dagman.condor import rescue
from dagman.engine.facts import DagStopping, Fact, RunReported
from dagman.engine.state.dag import DagState
from dagman.engine.state.steering import outdated_subdags
from dagman.engine.status import whereabouts
from dagman.folder.layout import RunFolder, shown, typed
from dagman.folder.lock import Lock
from dagman.graph.spec import Kind
from dagman.journal.attempts import attempts_in
from dagman.journal.file import JournalWriter, LastRun, survey
from dagman.journal.resubmit import resubmit_of, run_again, script_of
from dagman.journal.summary import STOPPED_BY_USER, RunSummary
from dagman.loading.dags import Loader
from dagman.recovery.power_cut import drop_unsynced_results
from dagman.recovery.replay import facts_of, loader_for, replay, unfinished_launches
from dagman.run.executor import in_one_line
from dagman.run.manager import StopRequests
from dagman.run.startup import remove_launches
from dagman.run.steering.commands import STOPS, interpret, rerun
from dagman.run.steering.inbox import Command, Reply
from dagman.run.steering.selection import select
from dagman.run.submit import refuse_copy_of_live_run, run_dag
from dagman.run.watcher import Watcher

_MOST_NAMED = 20


def steer_unattended(
    folder: RunFolder, command: Command, keeps_waiting: Callable[[RunSummary], bool] = lambda _: True
) -> Reply:
    """While a stop waits for jobs to end, `keeps_waiting` is asked about once a second."""
    name = typed(folder.dag_file)
    with ExitStack() as cleanup:
        lock = Lock(folder)
        cleanup.callback(lock.release)
        run = survey(folder.journal).last_run
        if command.verb == "reload":
            return Reply(
                f'{name} has no live manager. "dag submit {name}" reads its files as they are now.',
                error=True,
            )
        if run is None or (run.ended and command.verb != "rerun"):
            return _too_late(command, name)
        if run.ended:
            return _rerun_later(folder, run, command)
        if command.verb in ("stop", "kill"):
            return _stop_crashed(folder, run, command, lock, keeps_waiting)
        drop_unsynced_results(folder)  # or a command would pass over a node that only seems to be done
        run = survey(folder.journal).last_run or run
        engine = replay(folder, run, loader_for(run)).engine
        changes, reply = interpret(engine, command, time.time(), lambda *_: True)
        if not changes or command.dry_run:
            return reply
        _append(folder, changes)
        script = script_of(resubmit_of(run.started))
        going_on = f"running {script} again" if script else f'"dag submit {name}"'
        return reply._replace(message=f"{reply.message} Its manager is dead: {going_on} goes on with this.")


def _append(folder: RunFolder, facts: Iterable[Fact]) -> None:
    with closing(JournalWriter(folder.journal, survey(folder.journal).sound_length)) as journal:
        for fact in facts:
            journal.add(fact)
        journal.sync()


def _too_late(command: Command, name: str) -> Reply:
    if command.verb in STOPS:
        return Reply(f"{name} has ended already.")
    return Reply(
        f"{name} is not running. Change its files or flags instead, and submit it again.",
        error=True,
    )


class _StopWatcher(Watcher):
    def __init__(self, keeps_waiting: Callable[[RunSummary], bool]) -> None:
        self.stop_requests = StopRequests()
        self._keeps_waiting = keeps_waiting

    def refreshed(self, summary: RunSummary) -> None:
        if not self._keeps_waiting(summary):
            self.stop_requests.add("leave")


def _stop_crashed(
    folder: RunFolder, run: LastRun, command: Command, lock: Lock, keeps_waiting: Callable[[RunSummary], bool]
) -> Reply:
    """Its jobs may still run, and only a manager can find them."""
    loader = loader_for(run)
    how, _ = STOPS[command.verb]
    stop = DagStopping(time.time(), run.opened.dag, how, STOPPED_BY_USER)
    refuse_copy_of_live_run(folder, run)
    options, watcher = loader.options._replace(force=False, by_records=False), _StopWatcher(keeps_waiting)
    try:
        summary = run_dag(options, loader.folder, watcher, watcher.stop_requests, stop=stop, lock=lock)
    except InvalidInput as error:
        # A fault in the DAG or the journal must not keep jobs running. Those that finished are still collected.
        unfinished = unfinished_launches(folder, run)
        try:
            remove_launches(
                folder, run, loader, unfinished, lambda ends: _append(folder, ends) if ends else None
            )
        except DagmanError as failure:
            return Reply(f"{str(failure).removeprefix('error: ')} {_what_may_run(folder, run)}", error=True)
        return Reply(
            f"Its manager was dead, and its jobs are removed. No rescue file is written: {in_one_line(error)}"
            f' Once that is mended, "dag submit {typed(folder.dag_file)}" goes on, and skips finished nodes.'
        )
    ending = "" if summary["exit_code"] is None else " and ended it"
    return Reply(f"Its manager was dead, so this command took the run over{ending}.")


def _what_may_run(folder: RunFolder, run: LastRun) -> str:
    """By the journal alone, for a DAG that cannot be read."""
    jobs = [
        f"{attempt.node} {whereabouts(step.backend, step.backend_id, step.host)}"
        for attempt in attempts_in(facts_of(folder, run, lambda _: None))
        for step in attempt.steps
        if step.part != "subdag" and not step.ended
    ]
    more = f", and {len(jobs) - _MOST_NAMED:,} more" if len(jobs) > _MOST_NAMED else ""
    return f"These may still run: {', '.join(jobs[:_MOST_NAMED])}{more}."


def _rerun_later(folder: RunFolder, run: LastRun, command: Command) -> Reply:
    """After the end of a run, its rescue file is what the next one starts from."""
    loader = loader_for(run)
    dag = replay(folder, run, loader).engine.root
    assert dag is not None
    try:
        _, reply = rerun(select([dag], command.selection), time.time())
    except DagmanError as error:
        return Reply(str(error), error=True)
    if command.dry_run or not reply.nodes:
        return reply
    nodes = {dag.graph.index[name] for name in reply.nodes}
    number = run.opened.rescue_next
    if not number or not dag.settings.auto_rescue:
        return Reply(
            "this DAG takes up no rescue files, so all its nodes run at the next submit anyway.", error=True
        )
    for node in outdated_subdags(dag, nodes):
        _forget_inner_progress(loader, dag, node)
    path = rescue.write_rescue(dag, number, run.started.options, without=nodes)
    # The journal has it too, so that a second `dag rerun` adds to this one.
    _append(folder, [*rerun({dag: sorted(nodes)}, time.time())[0], RunReported(time.time())])
    resubmit = resubmit_of(run.started)
    how = "" if "script" in resubmit else f": it reads {shown(path)}"
    return reply._replace(message=f"{reply.message} To start them, {run_again(resubmit)}{how}.")


def _forget_inner_progress(loader: Loader, dag: DagState, node: int) -> None:
    """A sub-DAG that once failed has a rescue file still, and would do only the rest again."""
    try:
        loaded = loader.inner(dag, node)
    except InvalidInput:
        return
    files = loaded.dag.files
    rescue.set_aside([rescue.rescue_path(files, number) for number in rescue.rescue_numbers(files)])
    inner = loader.unopened(loaded, dag, dag.graph.names[node])
    for each, spec in enumerate(inner.specs):
        if spec.kind is Kind.SUBDAG:
            _forget_inner_progress(loader, inner, each)
