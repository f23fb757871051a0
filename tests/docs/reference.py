"""docs/reference/commands.md, made from the commands themselves. `make docs` writes it."""

import typer

from dagman.cli.main import dag_app
from stork.cli.main import app as stork

PAGE = """\
# Commands

`--help` after a command explains its flags, with examples. Results go to stdout, and diagnostics to stderr.
`dag --install-completion` and `stork --install-completion` set up completion for your shell.

{commands}

## Exit codes

| Code | `dag` | `stork` |
| --- | --- | --- |
| 0 | Success. | Success. |
| 1 | The DAG failed, was stopped or cannot be read, or the command could not be carried out. \
| A request that was waited for failed or was removed. |
| 2 | Bad usage, but for a bad flag of `condor_submit_dag`, which gives 1. \
| Bad usage or input, or a queue that cannot be used. |
| 130 | Ctrl-C, in a command that only watches. | Ctrl-C, which ends the wait and not the transfers. |
| 143 | SIGTERM: the manager left, and the jobs run on. | |
| Other | The code of an `ABORT-DAG-ON`. | |
"""


def commands():
    """Each command by its full name."""
    programs = {"dag": dag_app(), "stork": stork}
    groups = {program: typer.main.get_command(app) for program, app in programs.items()}
    return {
        f"{program} {name}": each
        for program, group in groups.items()
        for name, each in group.commands.items()
    }


def page():
    lines = [f"- `{name}`: {command.help.splitlines()[0]}" for name, command in commands().items()]
    return PAGE.format(commands="\n".join(lines))


if __name__ == "__main__":
    print(page(), end="")
