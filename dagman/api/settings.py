"""The keywords of `Workflow.run` and `Workflow.start`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from dagman.api.building.options import Text, Word, macros_from, whole_number, word_of
from dagman.api.errors import refusal, refuse_unknown, users_frame
from dagman.api.functions.modules import is_installed_file
from dagman.api.nodes import Node
from dagman.common.units import MIB, parse_size
from dagman.settings import IN_A_NOTEBOOK, Options, Order, Settings


class RunSettings(TypedDict, total=False):
    """Apart from `targets` and `adopt`, each is the flag of `dag submit` with that name."""

    backend: str | None
    cpus: int | None
    memory: int | str | None
    force: bool
    targets: "Node | Text | Iterable[Node | Text] | None"
    adopt: bool
    salvage: bool
    max_jobs: int
    max_disk: int | str | None
    max_idle: int
    max_pre: int
    max_post: int
    priority: int
    order: Order
    starts_per_second: float
    retry_delay: float
    always_run_post: bool
    config: Text | None
    import_env: bool
    include_env: Sequence[str]
    insert_env: Mapping[str, Word]
    job_commands: Mapping[str, Word]
    transfer: Literal["always", "if-needed"] | None
    ignore_requirements: bool
    notify: str | None
    forget_flags: bool


_OF_THE_DAG = set(Settings._fields) - {"config"}
_MAY_BE_TURNED_OFF = ("ignore_requirements", "import_env", "include_env", "insert_env", "notify")
_CHOICES = {"order": get_args(Order), "transfer": ("always", "if-needed")}
_LEAST = {"cpus": 1, "max_jobs": 0, "max_idle": 0, "max_pre": 0, "max_post": 0, "priority": -(2**31) + 1}


def options_from(dag_file: str, settings: Mapping[str, Any]) -> Options:
    refuse_unknown(settings, RunSettings.__optional_keys__, "setting")
    given = {name: _checked(name, value) for name, value in settings.items() if value is not None}
    turned_off = [name for name in _MAY_BE_TURNED_OFF if name in given and not given[name]]
    only = given.pop("targets", ())
    return Options(
        (dag_file,),
        only=only,
        turned_off=(*turned_off, *(() if only else ("only",))),  # or a crashed run's targets would be kept
        overrides={name: given.pop(name) for name in given.keys() & _OF_THE_DAG},
        backend_settings={"local": {name: given.pop(name) for name in given.keys() & {"cpus", "memory"}}},
        **given,
    )


def _checked(name: str, value: Any) -> Any:
    if name in _LEAST:
        return whole_number(name, value, _LEAST[name])
    if name in _CHOICES and value not in _CHOICES[name]:
        raise refusal(f"{name} cannot be {value!r:.40}", f"Write {' or '.join(map(repr, _CHOICES[name]))}.")
    if name in ("starts_per_second", "retry_delay") and not (isinstance(value, int | float) and value >= 0):
        raise refusal(f"{name} must be a number, 0 or more")
    if name == "max_disk":
        try:
            return parse_size(word_of(value), MIB)
        except ValueError as wanted:
            raise refusal(f"max_disk {wanted}, or a number of MiB") from None
    if name == "targets":
        listed = [value] if isinstance(value, Node | str | os.PathLike) else value
        return tuple(each.name if isinstance(each, Node) else word_of(each) for each in listed)
    if name == "include_env":
        return (value,) if isinstance(value, str) else tuple(value)
    if name == "insert_env":
        return {key: word_of(each) for key, each in value.items()}
    if name == "job_commands":
        return {key.lower(): text for key, text in macros_from(value)}
    return word_of(value) if name in ("config", "memory") else value


def script_from(folder: str) -> str:
    """The file to run again after a failure: the program if it is the user's own, or else the file that calls us."""
    program = getattr(sys.modules["__main__"], "__file__", None)
    for path in (program, users_frame().f_code.co_filename):
        if (
            path
            and path.endswith(".py")
            and os.path.isfile(path)
            and not is_installed_file(os.path.abspath(path))
        ):
            return os.path.relpath(path, folder)
    return IN_A_NOTEBOOK
