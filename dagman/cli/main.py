"""The `dag` command. Each module of commands imports what it needs only when it runs, to keep start-up short."""

import atexit
import gc
import sys
from collections.abc import Callable, Sequence

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # before the imports, whose objects would be searched 30 times

from dagman.cli import cache, check, explain, graph, lend, pool, report, stand_ins, status, steer, submit  # noqa: E402
from dagman.common.command_line import GroupedCommand, new_app, run_command  # noqa: E402

app = new_app("Run DAGMan workflows on this machine, Slurm, SSH hosts or HTCondor.", "dagman")

# typer would find a -h inside -maxhold, so for these commands `main` spells out our short flags.
_TAKES_CONDOR_FLAGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
_SHORT_FLAGS = {"submit": {"-h": "--help", "-n": "--dry-run"}, "check": {"-h": "--help"}}
_SECTIONS: dict[str, Sequence[Callable[..., None]]] = {
    "Start here": (submit.submit, status.status, explain.why, explain.logs, steer.stop),
    "Look closer": (check.check, graph.graph, status.wait, report.report, report.history),
    "Steer a run": steer.COMMANDS,
    "This machine": (pool.pool, lend.lend, cache.cache, stand_ins.stand_ins),
}
for heading, commands in _SECTIONS.items():
    for command in commands:
        app.command(
            cls=GroupedCommand,
            rich_help_panel=heading,
            context_settings=_TAKES_CONDOR_FLAGS if command.__name__ in _SHORT_FLAGS else None,
            epilog=submit.EPILOG if command is submit.submit else None,
        )(command)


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
    if spelled_out := _SHORT_FLAGS.get(function):
        words = [spelled_out.get(word, word) for word in words]
    run_command(app, "dag", words)
