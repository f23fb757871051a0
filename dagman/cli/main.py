"""The `dag` command. Each module of commands imports what it needs only when it runs, to keep start-up short."""

import atexit
import gc
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # before the imports, whose objects would be searched 30 times

from dagman.cli import cache, check, explain, graph, report, stand_ins, status, steer, submit  # noqa: E402
from dagman.common.command_line import new_app, run_command  # noqa: E402

app = new_app("Run DAGMan workflows on this machine, Slurm, SSH hosts or HTCondor.", "dagman")

# typer would find a -h inside -maxhold, so for these commands `main` spells it out.
_TAKES_CONDOR_FLAGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
app.command(context_settings=_TAKES_CONDOR_FLAGS, epilog=submit.EPILOG)(submit.submit)
app.command(context_settings=_TAKES_CONDOR_FLAGS)(check.check)
_VIEWS = (graph.graph, status.status, status.wait, explain.why, explain.logs, report.report, report.history)
for command in (*_VIEWS, *steer.COMMANDS, cache.cache, stand_ins.stand_ins):
    app.command()(command)


def main() -> None:
    gc.freeze()  # what the imports made stays for good
    atexit.register(gc.freeze)  # or Python would search all that we made for garbage, only to exit
    # typer prepares every command that it knows, and one is enough.
    words = sys.argv[1:]
    function = words[0].replace("-", "_") if words else ""
    asked = [each for each in app.registered_commands if each.callback and each.callback.__name__ == function]
    app.registered_commands = asked or app.registered_commands
    if words[:1] in (["check"], ["graph"], ["report"]):
        gc.disable()  # they make millions of objects and no garbage, and then exit
    if words[:1] in (["submit"], ["check"]):
        words = ["--help" if word == "-h" else word for word in words]
    run_command(app, "dag", words)
