"""The parts of a job that say what runs, where, and with which streams and environment."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from types import MappingProxyType

from dagman.common.paths import is_url
from dagman.common.problems import InvalidInput, did_you_mean
from dagman.job import NOTHING, Container
from dagman.language.submit import expressions, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.parts.draft import Draft

_IDLE_STEP = re.compile(r"/(?:\.?/)+")
_UNIVERSES = ("vanilla", "local", "scheduler", "container", "docker", "grid", "parallel", "vm", "java")
_UNIVERSE_NUMBERS = {
    "5": "vanilla",
    "7": "scheduler",
    "9": "grid",
    "10": "java",
    "11": "parallel",
    "12": "local",
    "13": "vm",
}


def absolute(path: str, folder: str) -> str:
    """Unlike normpath, this keeps `..`, whose meaning depends on symbolic links. A URL stays as it is."""
    if is_url(path):
        return path
    if path[0] != "/":
        path = f"{folder}/{path}"
    return _IDLE_STEP.sub("/", path) if "//" in path or "/./" in path else path


def _universe_name(text: str) -> str:
    name = _UNIVERSE_NUMBERS.get(text, text.lower())
    if name not in _UNIVERSES:
        hint = did_you_mean(name, _UNIVERSES, "Most jobs belong in the vanilla universe.")
        raise BadValue.quoting(text, "is no universe", hint)
    return name


def universe(draft: Draft) -> str:
    name = draft.read("universe", _universe_name) or "vanilla"
    return "vanilla" if name in ("container", "docker") else name


def container(draft: Draft) -> Container | None:
    if draft.part(universe) != "vanilla":
        return None
    image = words.unquoted(draft.text("container_image"))
    if docker_image := words.unquoted(draft.text("docker_image")):
        if image:
            raise draft.fault("docker_image", "the job names two images", "Keep container_image alone.")
        image = "docker://" + docker_image.removeprefix("docker://")
    if not image and (attribute := draft.table.get("my.singularityimage")):
        image = expressions.string(draft.text_of(attribute)) or ""
    if image:
        target = words.unquoted(draft.text("container_target_dir"))
        return Container(absolute(image, draft.part(folder)), target or None)
    if (name := draft.text("universe").lower()) in ("container", "docker"):
        raise draft.fault("universe", f"a {name} job needs an image", f"Add {name}_image.")
    return None


def folder(draft: Draft) -> str:
    path = draft.text("initialdir")
    return absolute(f"{path}/", draft.context.folder).rstrip("/") or "/" if path else draft.context.folder


def _unless_false(text: str) -> bool:
    """HTCondor looks only at the first letter of this command, so a comment may follow it."""
    return text[0] not in "Ff" and expressions.maybe_boolean(text) is not False


def _named_program(draft: Draft) -> str:
    """`cmd` is a common name for a macro, so it is no spelling like the others: it counts only in the last resort."""
    return draft.text("executable") or (draft.text_of(draft.table["cmd"]) if "cmd" in draft.table else "")


def transfers_executable(draft: Draft) -> bool:
    if draft.text("shell"):
        return False
    chosen = draft.read("transfer_executable", _unless_false)
    if chosen is not None:
        return chosen
    # In a container, a full path names a program of the image.
    has_image = draft.text("container_image") or draft.text("docker_image")
    return not has_image or _named_program(draft)[:1] not in ("/", "")


def executable(draft: Draft) -> str:
    if draft.text("shell"):
        return "/bin/sh"
    path = _named_program(draft)
    if path.rpartition("/")[2] == "condor_dagman" and draft.part(universe) in ("scheduler", "local"):
        raise _refusal_of_dagman(draft)
    if path and draft.part(transfers_executable):
        return absolute(path, draft.context.folder)
    if draft.part(container) or draft.part(universe) in ("grid", "vm"):
        return path  # the image finds it, or has an entry point
    if not path:
        raise draft.fault("executable", "the job has no executable", 'Add a line "executable = PROGRAM".')
    return absolute(path, draft.part(folder))


def _refusal_of_dagman(draft: Draft) -> InvalidInput:
    """Started by us, it would be no schedd's job. It would fail, or submit jobs that nothing here sees or stops."""
    files = [file for flag, file in pairwise(arguments(draft)) if flag.lower() == "-dag"] or ["FILE.dag"]
    hint = (
        f'In a DAG, write "SUBDAG EXTERNAL NAME {files[0]}" in place of the JOB line. '
        f'By itself, run "dag submit {shlex.join(files)}".'
    )
    return draft.fault(
        "executable", "this file starts HTCondor's own DAGMan, which only a schedd can run", hint
    )


def arguments(draft: Draft) -> Sequence[str]:
    if "shell" in draft.form.commands and (line := draft.text("shell")):
        return ("-c", line)
    if attribute := draft.table.get("my.arguments"):
        return tuple(
            draft.read_from(attribute, lambda text: words.quoted_words(expressions.string(text) or "")) or ()
        )
    return tuple(
        draft.read("arguments2", words.quoted_words) or draft.read("arguments", words.arguments) or ()
    )


def stream(command: str) -> Callable[[Draft], str | None]:
    def path(draft: Draft) -> str | None:
        name = draft.text(command)
        return absolute(name, draft.part(folder)) if name and name != "/dev/null" else None

    return path


def environment(draft: Draft) -> Mapping[str, str]:
    inherited = draft.part(_inherited)
    own = draft.read("environment2", words.environment) or draft.read("environment", words.environment)
    if attribute := draft.table.get("my.environment"):  # which takes the place of getenv too
        return MappingProxyType(draft.read_from(attribute, _environment_attribute) or {})
    return MappingProxyType({**inherited, **own}) if own else inherited


def _environment_attribute(text: str) -> dict[str, str]:
    return words.environment('"{}"'.format((expressions.string(text) or "").replace('"', '""')))


def _inherited(draft: Draft) -> Mapping[str, str]:
    text = words.unquoted(draft.text("getenv")).lower()
    if text in ("", "false", "f", "no", "0"):
        return NOTHING
    patterns = ["*"] if text in ("true", "t", "yes", "1") else re.findall(r"[^\s,;]+", text)
    unwanted = [pattern[1:] for pattern in patterns if pattern[0] == "!"]
    wanted = [pattern for pattern in patterns if pattern[0] != "!"] or ["*"]

    def is_among(name: str, patterns: list[str]) -> bool:
        return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)

    variables = draft.context.environment.items()
    return MappingProxyType(
        {name: value for name, value in variables if is_among(name, wanted) and not is_among(name, unwanted)}
    )


def priority(draft: Draft) -> int:
    return draft.read("priority", expressions.integer) or 0


def backend(draft: Draft) -> str | None:
    return words.unquoted(draft.text("dag_backend")) or None
