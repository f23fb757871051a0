"""Warnings about lines that will not do what their author expects."""

from collections.abc import Iterator
from functools import lru_cache

from dagman.language.submit.catalogue import COMMANDS, Treatment, treatment
from dagman.language.submit.context import NodeContext
from dagman.language.submit.reading import Reading
from dagman.language.submit.syntax import mentioned_names
from dagman.language.submit.templates import odd_default
from dagman.problems import Problem, nearest

_NAMES = [name for name in COMMANDS if "*" not in name]
_SHORT_FORMS = {"out": "output", "err": "error", "in": "input", "exe": "executable", "cmd": "executable"}
_BACKEND_PREFIX = "slurm_"


def warnings(reading: Reading, context: NodeContext) -> Iterator[Problem]:
    used = reading.mentions | mentioned_names(" ".join([*context.before.values(), *context.after.values()]))
    for name, definition in reading.table.items():
        text, place = definition.text, definition.place
        if text and (odd := odd_default(text)):
            message = f"{odd[:60]} stays as it is, as under HTCondor, because of a character in its default"
            yield Problem(message, place, "Put the default in a macro: $(name:$(fallback)).", warning=True)
        if name in used or name.startswith(("my.", _BACKEND_PREFIX)):
            continue
        treated = treatment(name)
        if treated in (Treatment.RUN, Treatment.PASSED_ON):
            continue
        if text is not None and name not in COMMANDS and (meant := _meant(name, treated)):
            message = f'"{name}" is not a submit command, and nothing uses it as a macro'
            yield Problem(message, place, f'Did you mean "{meant}"?', warning=True)
        elif treated and (text is not None or name in COMMANDS):
            message = f'"{name}" has an effect only on an HTCondor pool'
            yield Problem(message, place, "On any other backend the job runs without it.", warning=True)


@lru_cache(maxsize=1024)
def _meant(name: str, family: Treatment | None) -> str | None:
    if name in _SHORT_FORMS:
        return _SHORT_FORMS[name]
    if family is None:
        return nearest(name, _NAMES)
    if name.startswith("request_"):  # a pool's own resource, unless it is close to a standard one
        resource = nearest(name.removeprefix("request_"), ["cpus", "gpus", "memory", "mem", "disk"])
        return resource and f"request_{'memory' if resource == 'mem' else resource}"
    return None
