"""The `dag` command. Each module of commands imports what it needs only when it runs, to keep start-up short."""

import atexit
import gc
import sys
from importlib import import_module

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # before the imports, whose objects would be searched 30 times

import typer  # noqa: E402

from dagman.common.command_line import GroupedCommand, new_app, run_command  # noqa: E402

# typer would find a -h inside -maxhold, so for these commands `main` spells out our short flags.
_TAKES_CONDOR_FLAGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}
_SHORT_FLAGS = {"submit": {"-h": "--help", "-n": "--dry-run"}, "check": {"-h": "--help"}}
_STEERING = ("pause", "resume", "throttle", "hold", "release", "edit", "rerun", "reload")
# Under each heading of the help: the function of each command, and the module of this folder that has it.
_SECTIONS = {
    "Start here": {
        "submit": "submit",
        "status": "status",
        "why": "explain",
        "logs": "explain",
        "stop": "steer",
    },
    "Look closer": {
        "check": "check",
        "graph": "graph",
        "wait": "status",
        "report": "report",
        "history": "report",
    },
    "Steer a run": dict.fromkeys(_STEERING, "steer"),
    "This machine": {name: f"machine.{name}" for name in ("pool", "lend", "cache", "stand_ins")},
}


def dag_app(asked: str = "") -> typer.Typer:
    """With the command that is asked for, or else with all. Loading and preparing the others would slow it."""
    app = new_app("Run DAGMan workflows on this machine, Slurm, SSH hosts or HTCondor.", "dagman")
    commands = {name: (heading, home) for heading, homes in _SECTIONS.items() for name, home in homes.items()}
    for name in [asked] if asked in commands else commands:
        heading, home = commands[name]
        module = import_module(f"dagman.cli.{home}")
        app.command(
            cls=GroupedCommand,
            rich_help_panel=heading,
            context_settings=_TAKES_CONDOR_FLAGS if name in _SHORT_FLAGS else None,
            epilog=module.EPILOG if name == "submit" else None,
        )(getattr(module, name))
    return app


def main() -> None:
    words = sys.argv[1:]
    function = words[0].replace("-", "_") if words else ""
    app = dag_app(function)
    gc.freeze()  # what the imports made stays for good
    atexit.register(gc.freeze)  # or Python would search all that we made for garbage, only to exit
    if words[:1] in (["check"], ["graph"], ["report"]):
        gc.disable()  # they make millions of objects and no garbage, and then exit
    if spelled_out := _SHORT_FLAGS.get(function):
        words = [spelled_out.get(word, word) for word in words]
    run_command(app, "dag", words)
