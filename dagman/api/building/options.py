"""The keywords that nodes take, checked and turned into a `NodeSettings`."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias, TypedDict

from dagman.api import quoting
from dagman.api.building.names import check_name
from dagman.api.errors import refusal, refuse_unknown
from dagman.api.nodes import Node, NodeItem, NodeSettings, Pairs
from dagman.common.paths import is_url
from dagman.graph.spec import Kind, NodeSpec, Role, Script

Text: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Text | Iterable[Text]
Word: TypeAlias = Text | int | float

_LARGEST = 2**31 - 1
_NUMBERS = {  # the field of NodeSpec, and its range
    "priority": ("priority", -_LARGEST, _LARGEST),
    "retry": ("retries", 0, _LARGEST),
    "unless_exit": ("unless_exit", -_LARGEST, _LARGEST),
    "abort_on": ("abort_on", -_LARGEST, _LARGEST),
    "abort_return": ("abort_return", 0, 255),
    "pre_skip": ("pre_skip", 1, 255),
}
_COMMANDS = {
    "cpus": "request_cpus",
    "memory": "request_memory",
    "disk": "request_disk",
    "gpus": "request_gpus",
    "backend": "dag_backend",
}
_ONLY_FOR_ORDINARY = ("retry", "priority", "category", "abort_on")
_VARIABLE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MACRO_NAME = re.compile(r"(?!queue)\+?[A-Za-z_][\w.]*", re.ASCII | re.IGNORECASE)
_is_normal_path = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)*").fullmatch


class NodeOptions(TypedDict, total=False):
    """What every node takes. Each stands for the DAG command of its name."""

    category: str | None
    priority: int
    retry: int
    unless_exit: int | None
    abort_on: int | None
    abort_return: int | None
    pre: Text | Sequence[Word] | Script | None
    post: Text | Sequence[Word] | Script | None
    hold: Text | Sequence[Word] | Script | None
    pre_skip: int | None
    noop: bool


class JobOptions(NodeOptions, total=False):
    """What shell, Python and submit nodes take besides. `conda` is not for submit nodes."""

    role: Literal["final", "service", "provisioner"] | None
    cpus: int
    memory: int | str
    disk: int | str
    gpus: int
    backend: str | None
    container: Text | None
    conda: Text | None
    env: Mapping[str, Word]
    commands: Mapping[str, Word]


DEFAULT_SETTINGS = NodeSettings()
ON_THIS_MACHINE = NodeSettings(commands=(("universe", "local"), ("should_transfer_files", "NO")))


def settings_from(options: Mapping[str, Any], kind: Kind = Kind.JOB) -> NodeSettings:
    try:
        return _shared_settings(kind, **options)
    except TypeError:  # one of them is a list or dict
        return _settings(kind, **options)


def _settings(kind: Kind, /, **options: Any) -> NodeSettings:
    refuse_unknown(options, (JobOptions if kind is Kind.JOB else NodeOptions).__optional_keys__, "option")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"env", "commands"}:
        if not isinstance(given[name], Mapping):
            raise refusal(f"{name} must be a dict of names and values")
    commands = {_COMMANDS[name]: given[name] for name in given if name in _COMMANDS} | dict(
        given.get("commands", {})
    )
    environment = tuple(sorted((name, word_of(value)) for name, value in given.get("env", {}).items()))
    for name, _ in environment:
        if not _VARIABLE_NAME.fullmatch(name):
            raise refusal(
                f"{name!r:.80} cannot be the name of an environment variable", "Use letters, digits and _."
            )
    if "container" in given:
        commands["container_image"] = literal(_image(given["container"]))
    conda = _conda(given["conda"]) if "conda" in given else ""
    if "container" in given and is_environment_file(conda):
        hint = "Build the environment into the image, and give its name or folder there."
        raise refusal("an environment file cannot be built for a container", hint)
    return NodeSettings(_spec(kind, given), environment, macros_from(commands), conda=conda)


def _image(given: object) -> str:
    image = _path(given)
    if not is_url(image) and ":" in image and not os.path.exists(image):
        raise refusal(f"there is no image file {image}", f'For one of a registry, write "docker://{image}".')
    return image


def image_file(settings: NodeSettings) -> str | None:
    """The node's container image, if that is a file or folder on this machine."""
    image = dict(settings.commands).get("container_image", "")
    return None if is_url(image) or "$" in image or image.startswith("/cvmfs/") else image or None


def _conda(given: object) -> str:
    """As for conda itself, a text without a slash is a name."""
    path = _path(given)
    if is_url(path):
        raise refusal("conda cannot be a URL", "Fetch the file with transfer(), and give its path.")
    is_name = isinstance(given, str) and "/" not in given
    return path if is_name or "/" in path or is_environment_file(path) else f"./{path}"


def is_environment_file(conda: str) -> bool:
    return conda.lower().endswith((".yml", ".yaml"))


_shared_settings = lru_cache(maxsize=256, typed=True)(_settings)


@lru_cache(maxsize=256)
def lenient(settings: NodeSettings) -> NodeSettings:
    return settings._replace(strict=False)


def _spec(kind: Kind, given: Mapping[str, Any]) -> NodeSpec:
    fields: dict[str, Any] = {"noop": bool(given.get("noop"))}
    for name, (field, least, most) in _NUMBERS.items():
        if name in given:
            fields[field] = whole_number(name, given[name], least, most)
    for name, needed in (("unless_exit", "retry"), ("abort_return", "abort_on")):
        if name in given and needed not in given:
            raise refusal(f"{name} means nothing without {needed}", f"Add {needed}.")
    if "category" in given:
        fields["category"] = category_name(given["category"])
    if role := given.get("role"):
        if role not in ("final", "service", "provisioner"):
            raise refusal(f"there is no role {role!r:.40}", 'Write "final", "service" or "provisioner".')
        for name in given.keys() & _ONLY_FOR_ORDINARY:
            raise refusal(f"a {role} node cannot take {name}", "Leave it out.")
        fields["role"] = Role(role)
    fields.update({name: _script(given[name]) for name in ("pre", "post", "hold") if name in given})
    return NodeSpec(kind, **fields)


def _script(given: Any) -> Script:
    if isinstance(given, Script):
        script = given._replace(
            program=word_of(given.program), arguments=tuple(map(word_of, given.arguments))
        )
    else:
        listed = (
            given.split() if isinstance(given, str) else given if isinstance(given, list | tuple) else [given]
        )
        program, *arguments = map(word_of, listed or [""])
        script = Script(program, tuple(arguments))
    if not script.program:
        raise refusal("the script has no program", "Name one, or leave the script out.")
    for word in script.arguments:
        if word.split() != [word] or word.endswith("\\") or (isinstance(given, str) and word[0] in "'\""):
            hint = "A DAG file splits them at blanks, and knows no quotes. Put it in the script itself."
            raise refusal(f"{word!r:.80} cannot be an argument of a script", hint)
    return script


def category_name(name: str) -> str:
    check_name(name.removeprefix("+") if isinstance(name, str) else name, "category")
    return name


def whole_number(name: str, value: Any, least: int, most: int = _LARGEST) -> int:
    if not (hasattr(value, "__index__") and least <= value <= most):
        raise refusal(f"{name} must be a whole number from {least} to {most}, not {value!r:.40}")
    return int(value)


def macros_from(given: Mapping[str, Word]) -> Pairs:
    for name in given:
        if not (isinstance(name, str) and _MACRO_NAME.fullmatch(name)):
            hint = 'Use letters, digits and _, and do not begin with "queue".'
            raise refusal(f"{name!r:.80} cannot be the name of a submit command or variable", hint)
    return tuple((name, word_of(value)) for name, value in given.items())


def literal(text: str) -> str:
    try:
        return quoting.literal(text)
    except quoting.Unwritable as error:
        raise refusal(str(error), "Shell and Python nodes take any text.") from None


def word_of(value: object) -> str:
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str) or hasattr(value, "__float__"):
        return str(value)
    hint = (
        "Only Python functions can receive the value of a node." if isinstance(value, Node | NodeItem) else ""
    )
    raise refusal(f"expected a text, a path or a number, not {value!r:.80}", hint)


def paths_from(given: Paths) -> tuple[str, ...]:
    listed: Any = given
    if type(given) is not list and (isinstance(given, str | bytes) or not isinstance(given, Iterable)):
        listed = [given]
    return tuple([each if type(each) is str and _is_normal_path(each) else _path(each) for each in listed])


def _path(given: object) -> str:
    if isinstance(given, NodeItem):
        given = given.node
    if isinstance(given, Node):
        raise refusal(f'the node "{given.name}" is not a file', "Give its outputs here, or put it in after=.")
    path = word_of(given)
    if not path or "\0" in path:
        raise refusal("a path cannot be empty or hold a NUL character")
    if is_url(path):
        return path
    return os.path.normpath(os.path.expanduser(path) if path.startswith("~/") else path)
