"""Making a workflow's folder ready for the engine, so that it runs the nodes that have to run and no others."""

import glob
import os
import time
from contextlib import nullcontext, suppress

from dagman.api.building.wiring import Wiring
from dagman.api.functions.calls import Call
from dagman.api.nodes import Expansion, Node, WorkFromFile
from dagman.api.planning.ledger import PythonLedger
from dagman.api.planning.staleness import NEW, Assessment
from dagman.api.writing.files import WorkflowFiles
from dagman.api.writing.foreign_outputs import keep_foreign_outputs
from dagman.api.writing.paths import WorkflowPaths
from dagman.common.problems import InvalidInput
from dagman.common.whole_files import replace_file, sync_folder
from dagman.condor import rescue
from dagman.engine.facts import NodesReset
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import ACTIVE, DONE, WAITING
from dagman.folder.layout import RunFolder
from dagman.graph.spec import Kind, Role
from dagman.journal.file import JournalWriter, Survey, survey
from dagman.recovery.replay import loader_for, replay
from dagman.settings import Options

DONE_FILE = "done."


def prepare(
    wiring: Wiring, paths: WorkflowPaths, files: WorkflowFiles, options: Options
) -> tuple[Options, dict[str, str]]:
    """The options to run with, and why each node has to run. The caller holds the lock.

    A crash between any two steps leaves a ledger that claims no more than is true.
    """
    folder = wiring.folder
    run_folder = RunFolder(os.path.join(folder, paths.dag))
    found = survey(run_folder.journal)
    ledger = PythonLedger(run_folder)
    with suppress(InvalidInput) if options.force else nullcontext():
        ledger.read()
    own = {path for record in ledger.records.values() for path in record.outputs}
    keep_foreign_outputs(wiring, own, folder, paths)
    if options.force:
        ledger = PythonLedger(run_folder)
    ledger.settle(folder, {})
    files.save(folder)
    _remove_rescue_files(run_folder.dag_file)
    crashed = None if options.force else _crashed_dag(run_folder, found, options)

    def state(node: Node) -> int:
        return crashed.nodes.states[crashed.graph.index[node.name]] if crashed else WAITING

    assessment = Assessment(wiring, paths, ledger, lambda node: not crashed or state(node) == DONE)
    reasons = assessment.reasons
    running = {node for node in assessment.resumable if state(node) in ACTIVE}
    inner = {node for node in assessment.resumable if node.settings.spec.kind is Kind.SUBDAG}
    for node in reasons.keys() - running - inner:
        _remove_traces(node, folder, paths, reasons[node])
    if crashed:
        # A sub-DAG that failed is reset too, and then still goes on from its rescue file.
        ordinary = (node for node in reasons if node.settings.spec.role is Role.NORMAL)
        outdated = [node.name for node in ordinary if node not in running and state(node) != WAITING]
        _reset(run_folder, found, NodesReset(time.time(), crashed.id, outdated))
    else:
        files.remove_leftovers(folder)
        done = [node.name for node in wiring.nodes if node not in reasons]
        options = options._replace(rescue_file=_write_done_file(run_folder, done))
    assessment.enter(running | inner)
    ledger.save()
    return options, {node.name: reasons[node] for node in wiring.nodes if node in reasons}


def _crashed_dag(run_folder: RunFolder, found: Survey, options: Options) -> DagState | None:
    """The run that a dead manager left, over the DAG file as it is now, if it can go on."""
    run = found.last_run
    if run is None or run.ended or run.started.folder != os.path.dirname(run_folder.dag_file):
        return None
    on_damage = (lambda _: None) if options.salvage else None
    root = replay(run_folder, run, loader_for(run), on_damage=on_damage).engine.root
    return None if root is None or root.stop or root.winding_up else root


def _reset(run_folder: RunFolder, found: Survey, fact: NodesReset) -> None:
    journal = JournalWriter(run_folder.journal, found.sound_length)
    try:
        journal.add(fact)
        journal.sync()
    finally:
        journal.close()


def _write_done_file(run_folder: RunFolder, names: list[str]) -> str:
    """A rescue file. Its name is new each time, which tells the engine not to take over an earlier run."""
    for name in os.listdir(run_folder.path):
        if name.startswith(DONE_FILE):
            os.unlink(os.path.join(run_folder.path, name))
    path = os.path.join(run_folder.path, DONE_FILE + os.urandom(4).hex())
    replace_file(path, (f"DONE {name}\n" for name in names), durable=True)
    return path


def _remove_rescue_files(dag_file: str) -> None:
    for number in rescue.rescue_numbers([dag_file]):
        os.unlink(rescue.rescue_path([dag_file], number))
        sync_folder(os.path.dirname(dag_file))


def _remove_traces(node: Node, folder: str, paths: WorkflowPaths, reason: str) -> None:
    """What an earlier run of the node left, and that could pass for the work of this one."""
    work, spec = node.work, node.settings.spec
    if isinstance(work, Call) and not spec.noop:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, paths.value(node)[1]))
    elif isinstance(work, Expansion):
        _remove_rescue_files(os.path.join(folder, paths.inner(work.writer).dag))
    elif isinstance(work, Wiring):
        _remove_rescue_files(os.path.join(folder, paths.inner(node).dag))
        for inner in work.nodes:
            _remove_traces(inner, folder, paths.inner(node), reason)
    elif isinstance(work, WorkFromFile) and spec.kind is Kind.SUBDAG and reason != NEW:
        pattern = glob.escape(os.path.join(folder, spec.folder, str(work.source)))
        rescue.set_aside(glob.glob(f"{pattern}.rescue[0-9][0-9][0-9]"))
