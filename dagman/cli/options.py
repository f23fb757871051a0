"""The flags that `dag submit` and `dag check` share, and how they become `Options`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dagman.common.problems import InvalidInput
from dagman.common.site import BUNDLED_BACKENDS

if TYPE_CHECKING:
    from dagman.cli.condor_flags import CondorRequest

WHERE = "The pool"  # a heading in the help

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help="DAG files and condor_submit_dag's flags, or one submit file and name=value.",
        show_default=False,
    ),
]
BackendName = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help=f"Where jobs run: {', '.join(BUNDLED_BACKENDS)}, or a name from dagman.toml. Default: local.",
    ),
]
Cpus = Annotated[
    int | None,
    typer.Option(
        "--cpus",
        min=1,
        metavar="N",
        help="CPUs of the local pool. Default: all that we may use.",
        rich_help_panel=WHERE,
    ),
]
Memory = Annotated[
    str | None,
    typer.Option(
        "--memory", metavar="SIZE", help="Memory of the local pool, such as 8G.", rich_help_panel=WHERE
    ),
]
TransferMode = Annotated[
    Literal["always", "if-needed"] | None,
    typer.Option(
        "--transfer",
        help="Whether jobs get a sandbox, or run in place, unless their should_transfer_files is YES or NO.",
        rich_help_panel=WHERE,
    ),
]
IgnoreRequirements = Annotated[
    bool,
    typer.Option(
        "--ignore-requirements", help="Run jobs whose requirements no machine meets.", rich_help_panel=WHERE
    ),
]


def request_from(
    words: list[str], cpus: int | None, memory: str | None, overrides: dict[str, Any], **fields: Any
) -> "CondorRequest":
    from dagman.cli.condor_flags import parse_condor_flags

    try:
        request = parse_condor_flags(words)
    except InvalidInput as error:
        # A bad flag of DAGMan's kind gets DAGMan's exit code, and one of our kind gets ours.
        if any(word.startswith("--") and word.partition("=")[0] in str(error) for word in words):
            print(error, file=sys.stderr)
            raise typer.Exit(2) from None
        raise
    if not request.options.files:
        raise typer.BadParameter("name a DAG file.")
    options = request.options._replace(
        overrides={**request.options.overrides, **_given(overrides)},
        backend_settings={"local": _given({"cpus": cpus, "memory": memory})},
        **fields,
    )
    return request._replace(options=options)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
