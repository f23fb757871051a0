"""Commands to a run that has no manager: one that crashed, or one that has ended."""

import time
from contextlib import ExitStack

from dagman.engine.dag import DagState
from dagman.engine.facts import DagStopping, RunReported
from dagman.engine.nodes import DONE
from dagman.graph.spec import Kind
from dagman.problems import DagmanError, InvalidInput
from dagman.run import rescue
from dagman.run.commands import STOPS, interpret, rerun
from dagman.run.folder import RunFolder, shown
from dagman.run.inbox import Command, Reply
from dagman.run.journal import JournalWriter, LastRun, survey
from dagman.run.loading import Loader
from dagman.run.lock import Lock
from dagman.run.manager import Doorbell
from dagman.run.replay import loader_for, replay
from dagman.run.selection import select
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher


def steer_unattended(folder: RunFolder, command: Command) -> Reply:
    name = shown(folder.dag_file)
    with ExitStack() as cleanup:
        cleanup.callback(Lock(folder).release)
        found = survey(folder.journal)
        run = found.last_run
        if run is None or (run.ended and command.verb != "rerun"):
            return _too_late(command, name)
        if run.ended:
            return _rerun_later(folder, run, command)
        if command.verb not in STOPS:
            engine = replay(folder, run, loader_for(run)).engine
            changes, reply = interpret(engine, command, time.time(), lambda *_: None)
            if changes and not command.dry_run:
                journal = JournalWriter(folder.journal, found.sound_length)
                cleanup.callback(journal.close)
                for fact in changes:
                    journal.add(fact)
                journal.sync()
                return reply._replace(
                    message=f'{reply.message} Its manager is dead: "dag submit {name}" goes on with this.'
                )
            return reply
    return _stop_crashed(run, command)


def _too_late(command: Command, name: str) -> Reply:
    if command.verb in STOPS:
        return Reply(f"{name} has ended already.")
    return Reply(
        f'{name} is not running. Change its files or flags instead, and go on with "dag submit {name}".',
        error=True,
    )


def _stop_crashed(run: LastRun, command: Command) -> Reply:
    """Its jobs may still run, and only a manager can find them."""
    loader = loader_for(run)
    how, _ = STOPS[command.verb]
    stop = DagStopping(time.time(), run.opened.dag, how, "stopped by dag stop")
    run_dag(loader.options._replace(force=False), loader.folder, Watcher(), Doorbell(), stop=stop)
    return Reply("Its manager was dead, so this command took the run over and ended it.")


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
    for node in nodes:
        if dag.specs[node].kind is Kind.SUBDAG and dag.nodes.states[node] == DONE:
            _forget_inner_progress(loader, dag, node)
    # The journal has it too, so that a second `dag rerun` adds to this one.
    journal = JournalWriter(folder.journal, survey(folder.journal).sound_length)
    try:
        for fact in rerun({dag: sorted(nodes)}, time.time())[0]:
            journal.add(fact)
        journal.add(RunReported(time.time()))
        path = rescue.write_rescue(dag, number, without=nodes)
        journal.sync()
    finally:
        journal.close()
    return reply._replace(
        message=f'{reply.message} "dag submit {shown(folder.dag_file)}" runs them, by {shown(path)}.'
    )


def _forget_inner_progress(loader: Loader, dag: DagState, node: int) -> None:
    """A sub-DAG that once failed has a rescue file still, and would do only the rest again."""
    try:
        files = loader.inner(dag, node).dag.files
    except InvalidInput:
        return
    rescue.set_aside([rescue.rescue_path(files, number) for number in rescue.rescue_numbers(files)])
