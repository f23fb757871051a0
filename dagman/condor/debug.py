"""SCRIPT DEBUG: a script's output, appended to a shared file in one piece under a header."""

import os
from contextlib import suppress

from dagman.backend import Ended
from dagman.engine.macros import script_arguments
from dagman.engine.state.dag import ScriptRun
from dagman.folder.layout import RunFolder
from dagman.folder.permissions import create_like
from dagman.language.text import open_to_append
from dagman.loading.dags import node_folder
from dagman.loading.jobs import debug_captures


def append_debug_output(folder: RunFolder, run: ScriptRun, ended: Ended) -> None:
    dag, node = run.dag, run.node
    script = dag.specs[node].script(run.kind)
    if script is None or script.debug_file is None:
        return
    import shutil

    status = f"ExitCode={ended.code}" if ended.code >= 0 else f"ExitSignal={-ended.code}"
    command = " ".join([script.program, *script_arguments(dag, node, script)])
    header = f"*** Node={dag.graph.names[node]} Type={run.kind.upper()} {status} Completion={int(ended.time)}"
    debug_file = os.path.join(node_folder(dag, node), script.debug_file)
    create_like(dag.dag.files, debug_file)  # the header quotes the script's line
    with open_to_append(debug_file) as file:
        file.write(os.fsencode(f"{header} Cmd='{command}'\n"))
        for path in filter(None, debug_captures(folder, ended.tag, script)):
            with suppress(FileNotFoundError), open(path, "rb") as capture:
                shutil.copyfileobj(capture, file)
                os.unlink(path)
