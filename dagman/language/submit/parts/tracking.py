"""The part of a job that says what its result depends on, beyond what HTCondor's commands tell."""

import re
from contextlib import suppress

from dagman.job import Job, Tracking
from dagman.language.submit import expressions, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.parts.draft import Draft

TEMPORARY_FILES = "dag_temporary_files"
# A variable of the nodes that hand their parents' values to their children. A value may be a temporary file's name.
PASSES_VALUES_ON = "passes_values_on"
_QUOTED_OR_NOT = re.compile(r'"(?>(?:[^"]|"")*)"?|[^"]++')
_NAMED_DIGEST = re.compile(r"[\w-]+=\w+", re.ASCII)


def file_names(text: str) -> tuple[str, ...]:
    """In double quotes, words as in `arguments`. Outside them, names between commas or blanks."""
    names: list[str] = []
    for part in _QUOTED_OR_NOT.findall(text):
        if part.startswith('"'):
            names += (name for word in words.quoted_words(part) if (name := word.removesuffix(",")))
        else:
            names += part.replace(",", " ").split()
    return tuple(names)


def _named_digests(text: str) -> tuple[tuple[str, str], ...]:
    parts = words.unquoted(text).split()
    if not all(map(_NAMED_DIGEST.fullmatch, parts)):
        raise BadValue(
            "each of its words must be NAME=DIGEST", 'Write it as in "function=5b1f0a77 data=90e1".'
        )
    return tuple((name, digest) for name, _, digest in (part.partition("=") for part in parts))


def temporary_file_names(text: str) -> tuple[str, ...]:
    for name in (names := file_names(text)):
        if "://" in name:
            raise BadValue("a temporary file cannot be a URL", "A DATA node can remove it from its server.")
        if "*" in name:
            raise BadValue(
                "a temporary file cannot be a pattern", "Put such files in a folder, and name that."
            )
    return names


def temporary_names(job: Job) -> tuple[str, ...]:
    """A DATA node has no submit file, so it names them in VARS."""
    if job.data:
        with suppress(BadValue):
            return temporary_file_names(job.data.variables.get(TEMPORARY_FILES, ""))
    return job.tracking.temporary


def tracking(draft: Draft) -> Tracking:
    temporary = draft.read(TEMPORARY_FILES, temporary_file_names) or ()
    value = (draft.read("dag_value_file", file_names) or ())[:1]
    return Tracking(
        inputs=draft.read("dag_inputs", file_names) or (),
        possible_inputs=draft.read("dag_possible_inputs", file_names) or (),
        outputs=(draft.read("dag_outputs", file_names) or ()) + value,
        temporary=temporary,
        programs=draft.read("dag_programs", file_names) or (),
        command=draft.text("dag_command"),
        parameters=draft.read("dag_parameters", _named_digests) or (),
        skip_if_dataflow=bool(draft.read("skip_if_dataflow", expressions.boolean)) and not temporary,
        value_file="".join(value),
    )
