"""condor_submit_dag: start a DAG in the background, by DAGMan's rules for what an earlier run has left."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from dagman.cli.condor_flags import INHERITED, parse_condor_flags, read_condor_flags
from dagman.cli.running import run_from_terminal
from dagman.common.problems import InvalidInput, Problem
from dagman.condor.dagman_logs import BESIDE, DAG_LOG, LOCK, out_path, tell_of_failed_start
from dagman.condor.rescue import rescue_numbers, rescue_path, set_aside
from dagman.condor.stand_in_scripts import VERSION_LINES
from dagman.folder.layout import RunFolder
from dagman.folder.lock import holder_of
from dagman.folder.permissions import create_like
from dagman.journal.file import survey
from dagman.journal.summary import RunSummary
from dagman.language.classad.words import join_words
from dagman.settings import Options
from dagman.stand_ins.calling_job import environment_for_manager, has_mark_of_job

_SUBMIT_FILE, _LIBRARY_OUT, _LIBRARY_ERROR = ".condor.sub", ".lib.out", ".lib.err"
_OWN_COMMAND = ("-P", "-m", "dagman.stand_ins.main", "condor_submit_dag")  # after the interpreter
_FOREGROUND = "-foreground"  # ours, for NAME.condor.sub: run the DAG in this process, and exit with its code
_NOT_BUILT = {
    "insert_sub_file": "The manager is no HTCondor job. Put the lines into the nodes' submit files.",
    "dagman": "The manager is always dagman's own.",
    "valgrind": "The manager is always dagman's own.",
    "lockfile": "The lock file is always NAME.dag.lock.",
    "dumprescue": 'Use "dag check" to see whether the DAG can be read.',
}
_HARMLESS_APPENDS = ("notification", "notify_user", "description", *INHERITED)
_NOT_SUBMITTED = '-no_submit given, not submitting DAG to HTCondor. You can do this with:\n"condor_submit {}"'
_CLOSING_SECONDS = 60
_RULE = "-" * 71


def main(words: Sequence[str]) -> int:
    if any(word.lower().lstrip("-") in ("h", "help", "version") for word in words if word.startswith("-")):
        usage = 'Usage: condor_submit_dag [options] dag_file...\nIt is dagman\'s stand-in: see "dag submit --help".'
        print(VERSION_LINES if "version" in words[0] else usage)
        return 0
    is_foreground = _FOREGROUND in words
    if has_mark_of_job() and not is_foreground:
        os.execve(sys.executable, [sys.executable, *_OWN_COMMAND, *words], environment_for_manager())
    words = [word for word in words if word != _FOREGROUND]
    given = {name: value for name, value, _ in read_condor_flags(words) if name}
    options = _options(words, given)
    folder = RunFolder(os.path.abspath(options.files[0]))
    _await_end_of_last_manager(folder)
    last = survey(folder.journal).last_run
    if last and not (last.reported or holder_of(folder)):
        # HTCondor would have started its DAGMan again. With a refusal here, -force would be the next try.
        options = options._replace(changed="keep")
        if not options.force:
            print("The last manager of this DAG did not finish. Taking over its run.", file=sys.stderr)
    elif not (is_foreground or _may_go_on(options, given)):
        return 1
    numbers = _rescue_numbers(options) if options.force and not holder_of(folder) else []
    if superseded := [rescue_path(options.files, number) for number in numbers]:
        print("Renaming rescue DAGs newer than number 0", file=sys.stderr)
        print(*(f"Renaming {path}" for path in superseded), sep="\n", file=sys.stderr)
    if "no_submit" in given:
        set_aside([os.path.abspath(path) for path in superseded])
        _write_submit_file(options, words)
        print(_list_of_files(options, _NOT_SUBMITTED))
        return 0
    announce = None if is_foreground else partial(_announce, options, words, "terse" in given)
    try:
        return run_from_terminal(options, announce)
    except InvalidInput as error:
        if not (holder_of(folder) or os.path.exists(folder.dag_file + LOCK)):
            tell_of_failed_start(folder.dag_file, options.dagman_out, str(error))
        raise


def _options(words: Sequence[str], given: Mapping[str, str | int]) -> Options:
    options = parse_condor_flags(words).options
    for name, value, _ in read_condor_flags(words):
        command, _, text = (part.strip().lower() for part in str(value).partition("="))
        if name in _NOT_BUILT:
            raise InvalidInput(Problem(f"this condor_submit_dag has no flag -{name}", hint=_NOT_BUILT[name]))
        if name == "append" and (command, text) == ("getenv", "true"):
            options = options._replace(import_env=True)
        elif name == "append" and not (command in _HARMLESS_APPENDS or command.startswith(("+", "my."))):
            hint = f"The manager is no HTCondor job. Its nodes inherit only {' and '.join(INHERITED)}."
            raise InvalidInput(Problem(f"this condor_submit_dag cannot -append {command}", hint=hint))
    if not options.files:
        raise InvalidInput(Problem("no DAG file is named", hint="Write condor_submit_dag FILE.dag."))
    for file in options.files:
        os.stat(file)
    out_folder = os.path.abspath(str(given["outfile_dir"])) if "outfile_dir" in given else BESIDE
    return options._replace(dagman_out=out_folder, forget_flags=True)


def _await_end_of_last_manager(folder: RunFolder) -> None:
    """A tool may submit again as soon as the logs tell of the end, which is a moment before the manager lets go."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    while holder_of(folder) and not os.path.exists(folder.dag_file + LOCK) and time.monotonic() < deadline:
        last = survey(folder.journal).last_run
        if not (last and last.started.options.get("dagman_out")):
            return
        time.sleep(0.05)


def _may_go_on(options: Options, given: Mapping[str, str | int]) -> bool:
    """The files of an earlier run stand in the way, unless this one goes on from it or is told to replace them."""
    if options.force or options.rescue_from or options.rescue_file or options.load_save:
        return True
    if given.get("autorescue", 1) and (numbers := _rescue_numbers(options)):
        if "terse" not in given:
            print(f"Running rescue DAG {numbers[-1]}")
        return True
    names = (options.files[0] + ending for ending in (_SUBMIT_FILE, _LIBRARY_OUT, _LIBRARY_ERROR, DAG_LOG))
    if "update_submit" in given or not (found := [name for name in names if os.path.exists(name)]):
        return True
    print(
        *(f'ERROR: "{name}" already exists.' for name in found),
        "\nSome file(s) needed by condor_dagman already exist. Either:\n- Rename them",
        '- Use the "-f" option to force them to be overwritten\n\tor',
        '- Use the "-update_submit" option to update the submit file and continue.',
        sep="\n",
        file=sys.stderr,
        flush=True,
    )
    print()
    return False


def _rescue_numbers(options: Options) -> list[int]:
    return rescue_numbers([os.path.abspath(file) for file in options.files])


def _announce(options: Options, words: Sequence[str], is_terse: bool, _: RunSummary) -> None:
    """The run has begun."""
    _write_submit_file(options, words)
    for ending in (_LIBRARY_OUT, _LIBRARY_ERROR):
        create_like(options.files, os.path.abspath(options.files[0] + ending))
    run = survey(RunFolder(os.path.abspath(options.files[0])).journal).last_run
    assert run
    cluster = run.opened.dag
    whole = f"Submitting job(s).\n1 job(s) submitted to cluster {cluster}.\n{_list_of_files(options)}"
    print(f"{cluster}.0 - {cluster}.0" if is_terse else whole, flush=True)


def _list_of_files(options: Options, last_words: str = "") -> str:
    file = options.files[0]
    files = {
        "File for submitting this DAG to HTCondor": file + _SUBMIT_FILE,
        "Log of DAGMan debugging messages": out_path(file, options.dagman_out),
        "Log of HTCondor library output": file + _LIBRARY_OUT,
        "Log of HTCondor library error messages": file + _LIBRARY_ERROR,
        "Log of the life of condor_dagman itself": file + DAG_LOG,
    }
    rows = [f"{words:<51}: {name}" for words, name in files.items()]
    advice = [last_words.format(file + _SUBMIT_FILE)] if last_words else []
    return "\n".join(["", _RULE, *rows, "", *advice, _RULE])


def _write_submit_file(options: Options, words: Sequence[str]) -> None:
    """One that works, for those who give it to condor_submit or make it a node of another DAG."""
    file = options.files[0]
    command = [*_OWN_COMMAND, _FOREGROUND]
    for name, value, word in read_condor_flags(words):
        if name not in ("force", "no_submit"):  # with -force, each retry would start over
            command += [word] if not name or isinstance(value, bool) else [word, str(value)]
    commands = {
        "universe": "scheduler",
        "executable": sys.executable,
        "arguments": '"{}"'.format(join_words(command).replace('"', '""')),
        "getenv": "true",
        "output": file + _LIBRARY_OUT,
        "error": file + _LIBRARY_ERROR,
        "log": file + DAG_LOG,
        "kill_sig": "SIGINT",  # at which it removes its jobs and writes a rescue file
        "job_max_vacate_time": "600",
    }
    lines = [f"{name} = {text.replace('$', '$(DOLLAR)')}\n" for name, text in commands.items()]
    path = Path(os.path.abspath(file + _SUBMIT_FILE))
    path.unlink(missing_ok=True)
    path.touch(0o600)  # -insert_env may give a secret
    path.write_text(
        "".join(["# Generated by dagman's condor_submit_dag\n", *lines, "queue\n"]), errors="surrogateescape"
    )
