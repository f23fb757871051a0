"""docs/commands.md, made from the commands themselves. `make docs` writes it."""

import inspect

import typer

from dagman.cli.main import app as dag
from stork.cli.main import app as stork

HEAD = """\
# Command reference

Made from the code by `make docs`. Results go to stdout and diagnostics to stderr. `dag --install-completion` and
`stork --install-completion` set up completion for your shell.
"""


def commands():
    """Each command by its full name."""
    programs = {"dag": dag, "stork": stork}
    groups = {program: typer.main.get_command(app) for program, app in programs.items()}
    return {
        f"{program} {name}": each
        for program, group in groups.items()
        for name, each in group.commands.items()
    }


def page():
    parts = [HEAD]
    for name, command in commands().items():
        context = typer.Context(command, info_name=name, terminal_width=120, max_content_width=120)
        parts.append(f"## {name}\n\n```text\n{inspect.cleandoc(command.get_help(context))}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
