"""Warnings about lines that will not do what their author expects."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice

from dagman.common.problems import Place, Problem, did_you_mean, nearest
from dagman.common.site import BUNDLED_BATCH_SYSTEMS
from dagman.language.submit.catalogue import ALIASES, COMMANDS, Treatment, treatment
from dagman.language.submit.context import NodeContext
from dagman.language.submit.macros.definitions import Table
from dagman.language.submit.macros.templates import odd_default
from dagman.language.submit.parts.draft import macros_read_in
from dagman.language.submit.parts.sites import FLAVOURS
from dagman.language.submit.reading import DefinitionsAtQueue
from dagman.language.submit.syntax import COMMENT_HINT, has_comment, mentioned_names
from dagman.language.submit.words import unquoted

_NAMES = [name for name in COMMANDS if "*" not in name and "." not in name]
_SHORT_FORMS = {"out": "output", "err": "error", "in": "input", "exe": "executable"}
_BACKEND_PREFIXES = [f"{name}_" for name in BUNDLED_BATCH_SYSTEMS]  # they check these commands themselves
ONLY_ON_HTCONDOR = "Anywhere else the job runs without it."
_NO_COMMAND = '"{}" is not a submit command, and nothing uses it as a macro'
_MOST_NAMES = 500  # finding a near spelling takes a millisecond


def warnings(reading: DefinitionsAtQueue, context: NodeContext) -> Iterator[Problem]:
    used = mentioned_names(" ".join([*context.before.values(), *context.after.values()]))
    used.update(*(description.mentions for description in reading.descriptions))
    for name, definition in islice(reading.table.items(), _MOST_NAMES):
        notes = list(_about_text(name, definition.text or ""))
        if name not in used and not name.startswith(("my.", *_BACKEND_PREFIXES)):
            notes += _about_name(name, is_in_file=definition.text is not None)
        yield from (Problem(message, definition.place, hint, warning=True) for message, hint in notes)


def about_added(names: Iterable[str], table: Table, place: Place | None) -> Iterator[Problem]:
    """For names that a rule or `dag edit` adds to a description, and that seem to be misspelt commands."""
    for name in names:
        if name.startswith(("my.", *_BACKEND_PREFIXES)) or name in ALIASES or name in COMMANDS:
            continue
        if (meant := _meant(name, treatment(name))) and name not in macros_read_in(table):
            yield Problem(_NO_COMMAND.format(name), place, f'Did you mean "{meant}"?', warning=True)


def _about_text(name: str, text: str) -> Iterator[tuple[str, str]]:
    if odd := odd_default(text):
        start = odd.partition(":")[0][:60]
        message = f"{start}:...) stays as it is, as under HTCondor, because of a character in its default"
        yield message, "Put the default in a macro: $(name:$(fallback))."
    if (
        name == "my.jobflavour"
        and "$" not in text
        and (flavour := unquoted(text.strip()).lower()) not in FLAVOURS
    ):
        otherwise = f"Give +MaxRuntime in seconds, or one of {', '.join(FLAVOURS)}."
        yield (
            "this +JobFlavour is not known, so it sets no time limit",
            did_you_mean(flavour, FLAVOURS, otherwise),
        )
    if name in ALIASES and name != "shell" and has_comment(text):
        yield f'the value of "{name}" includes the "#" and what follows it', COMMENT_HINT
    if name in ALIASES and ALIASES[name][0] != "environment" and "$$(condorscratchdir" in text.lower():
        message = f'$$(CondorScratchDir) gives the scratch folder only in "environment", and not in "{name}"'
        yield message, "Read $_CONDOR_SCRATCH_DIR in the job."


def _about_name(name: str, is_in_file: bool) -> Iterator[tuple[str, str]]:
    """A node's variables often serve several descriptions, so one that this does not use is no mistake."""
    treated = treatment(name)
    if treated in (Treatment.RUN, Treatment.PASSED_ON, Treatment.ONLY_HTCONDOR):
        return
    if is_in_file and name not in COMMANDS and (meant := _meant(name, treated)):
        yield _NO_COMMAND.format(name), f'Did you mean "{meant}"?'
    elif treated and (is_in_file or name in COMMANDS):
        yield f'"{name}" has an effect only on an HTCondor pool', ONLY_ON_HTCONDOR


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
