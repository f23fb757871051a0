"""Which run a command means, when its DAG file is left out or lies in another folder."""

import json
import os
from contextlib import suppress

from dagman.common.problems import DagmanError, printable
from dagman.common.whole_files import replace_file
from dagman.folder.layout import SUFFIX, RunFolder, typed
from dagman.folder.permissions import mode_like

# In a working folder: the DAG files elsewhere that were submitted from it, as a JSON string to a line.
ELSEWHERE = ".dagman-runs"


def note_run(working_folder: str, run: RunFolder) -> None:
    """Let commands that are given in `working_folder` find this run."""
    # In a read-only or full folder, commands still take the DAG file's name.
    with suppress(OSError):
        if os.path.samefile(os.path.dirname(run.dag_file), working_folder):
            return
        known = _noted(working_folder)
        if run not in known:
            path, files = os.path.join(working_folder, ELSEWHERE), [each.dag_file for each in (*known, run)]
            names = (file.removeprefix(os.path.join(working_folder, "")) for file in files)
            lines = (f"{json.dumps(name)}\n" for name in names)
            replace_file(path, lines, mode=mode_like(map(os.path.dirname, files), path))


def find_run(file: str | None) -> RunFolder:
    if file is None:
        runs = _runs_here()
        if len(runs) == 1:
            return runs[0]
        advice = _name_one_of(runs) if runs else 'Name the DAG file, or start one with "dag submit"'
        raise DagmanError(printable(f"error: {len(runs) or 'no'} DAGs have run in this folder. {advice}."))
    for candidate in (file, file.rstrip("/").removesuffix(SUFFIX)):
        if (folder := RunFolder(os.path.abspath(candidate))).has_run():
            return folder
        with suppress(FileNotFoundError, NotADirectoryError):
            os.stat(folder.journal)  # says so if the run is there, and closed to this user
    runs = _runs_here()
    if len(joint := [run for run in runs if os.path.abspath(file) in _files_of(run)]) == 1:
        return joint[0]
    alike = [run for run in runs if os.path.basename(run.dag_file) == os.path.basename(file)]
    advice = (
        _name_one_of(joint or alike) if joint or alike else 'Check the name, or start it with "dag submit"'
    )
    raise DagmanError(printable(f"error: {file} has not been run. {advice}."))


def _name_one_of(runs: list[RunFolder]) -> str:
    return f"Name one of: {', '.join(typed(run.dag_file) for run in runs)}"


def _runs_here() -> list[RunFolder]:
    here = os.getcwd()
    own = (os.path.join(here, name.removesuffix(SUFFIX)) for name in os.listdir() if name.endswith(SUFFIX))
    runs = [*filter(RunFolder.has_run, map(RunFolder, own)), *_noted(here)]
    return sorted({os.path.realpath(run.path): run for run in runs}.values())


def _noted(folder: str) -> list[RunFolder]:
    """Those whose run is still there."""
    runs = []
    with suppress(OSError), open(os.path.join(folder, ELSEWHERE), "rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                runs.append(RunFolder(os.path.normpath(os.path.join(folder, json.loads(line)))))
    return [run for run in runs if run.has_run()]


def _files_of(run: RunFolder) -> list[str]:
    """Several DAG files that run as one keep their records under the name of the first."""
    from dagman.journal.file import survey

    with suppress(OSError, DagmanError):
        if last := survey(run.journal).last_run:
            return list(last.opened.files)
    return []
