"""The parts of a job that count only away from an HTCondor pool: the run time that it states for its site, and the
commands that nothing but HTCondor carries out."""

from dagman.language.submit import expressions, words
from dagman.language.submit.catalogue import Treatment, treatment
from dagman.language.submit.parts.attributes import attributes
from dagman.language.submit.parts.draft import Draft, macros_read_in

_HOUR, _DAY = 3600, 86400
#: The values of +JobFlavour, which are CERN's, in seconds.
FLAVOURS = {
    "espresso": 1200,
    "microcentury": _HOUR,
    "longlunch": 2 * _HOUR,
    "workday": 8 * _HOUR,
    "tomorrow": _DAY,
    "testmatch": 3 * _DAY,
    "nextweek": 7 * _DAY,
}
_SWITCHES = ("docker_override_entrypoint", "log_xml", "manifest", "suspend_job_at_exec")


def stated_seconds(draft: Draft) -> int | None:
    for name in ("my.maxruntime", "my.requestruntime"):
        if name in draft.table and (text := draft.read_from(draft.table[name], expressions.canonical)):
            text = words.unquoted(text) if words.unquoted(text).isdecimal() else text
            ad = draft.part(attributes) if expressions.references(text) else {}
            seconds = int(text) if text.isdecimal() else expressions.amount(text, ad)
            if seconds and seconds > 0:
                return seconds
    flavour = draft.table.get("my.jobflavour")
    return FLAVOURS.get(words.unquoted(draft.text_of(flavour)).lower()) if flavour else None


def needs_htcondor(draft: Draft) -> tuple[str, ...]:
    """A name that the description reads as a macro is taken for one."""
    names = [name for name in draft.table if treatment(name) is Treatment.ONLY_HTCONDOR]
    macros = macros_read_in(draft.table) if names else ()
    return tuple(
        draft.table[name].name.replace("my.", "+")
        for name in names
        if name not in macros and _asks_for_something(name, draft.text_of(draft.table[name]))
    )


def _asks_for_something(name: str, text: str) -> bool:
    truth = expressions.maybe_boolean(text) if text else False
    return bool(truth) if name in _SWITCHES else truth is not False
