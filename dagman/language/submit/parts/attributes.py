"""What a description adds to the job's ad: its own attributes, requirements and policy expressions."""

import re
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType

from dagman.job import NOTHING
from dagman.language import cron
from dagman.language.submit import expressions, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.macros.definitions import DefinedBy, Definition
from dagman.language.submit.parts import gpus, requests
from dagman.language.submit.parts.draft import Draft

_DEFAULT_MAX_RETRIES = 2
_ATTRIBUTE_NAME = re.compile(r"[A-Za-z_]\w*", re.A)
_EXPRESSIONS = {
    "requirements": "Requirements",
    "on_exit_remove": "OnExitRemove",
    "on_exit_hold": "OnExitHold",
    "on_exit_hold_reason": "OnExitHoldReason",
    "on_exit_hold_subcode": "OnExitHoldSubCode",
    "periodic_hold": "PeriodicHold",
    "periodic_hold_reason": "PeriodicHoldReason",
    "periodic_hold_subcode": "PeriodicHoldSubCode",
    "periodic_release": "PeriodicRelease",
    "periodic_remove": "PeriodicRemove",
    "noop_job": "IsNoopJob",
    "noop_job_exit_code": "NoopJobExitCode",
    "noop_job_exit_signal": "NoopJobExitSignal",
}
_STRINGS = {
    "accounting_group": "AcctGroup",
    "accounting_group_user": "AcctGroupUser",
    "project_name": "ProjectName",
}


def attributes(draft: Draft) -> Mapping[str, str]:
    """Built from pieces, so that one attribute that varies does not have the others parsed again."""
    ad = {**draft.part(from_commands), **draft.part(_labels), **draft.part(gpus.gpu_attributes)}
    if custom := draft.part(_custom_parts):
        spelled = {name.lower(): name for name in ad}
        for name, build in custom:
            ad[spelled.get(name.lower(), name)] = draft.part(build)
    ad |= {name: text for name, text in draft.part(requests.stated).items() if isinstance(text, str)}
    return MappingProxyType(ad) if ad else NOTHING


def _custom_parts(draft: Draft) -> list[tuple[str, "partial[str]"]]:
    commands = draft.form.commands
    edited = {
        attribute.lower()
        for command, attribute in _EXPRESSIONS.items()
        if command in commands and commands[command].origin is DefinedBy.AFTER
    }
    return [
        (definition.name[3:], partial(_custom, definition))
        for name, definition in draft.table.items()
        if name.startswith("my.")
        and name[3:] not in requests.REQUEST_ATTRIBUTES
        and name != "my.environment"  # which may hold secrets
        and (name[3:] not in edited or definition.origin is DefinedBy.AFTER)
    ]


def _custom(definition: Definition, draft: Draft) -> str:
    if not _ATTRIBUTE_NAME.fullmatch(definition.name[3:]):
        hint = "Use letters, digits and underscores, and do not start with a digit."
        raise draft.refusal(definition, BadValue(f'"{definition.name[3:]}" cannot name an attribute', hint))
    return draft.read_from(definition, expressions.canonical) or "undefined"


def _labels(draft: Draft) -> dict[str, str]:
    labels = {name: draft.text_of(draft.table[key]) for key, name in _STRINGS.items() if key in draft.table}
    labels["JobBatchName"] = draft.text("batch_name")
    return {name: expressions.quoted(words.unquoted(text)) for name, text in labels.items() if text}


def from_commands(draft: Draft) -> dict[str, str]:
    ad = {
        attribute: text
        for command, attribute in _EXPRESSIONS.items()
        if (text := draft.read(command, expressions.canonical))
    }
    ranking = draft.table.get("rank") or draft.table.get("preferences")
    if ranking and (rank := draft.read_from(ranking, expressions.canonical)):
        ad["Rank"] = rank
    if start := _start(draft):
        ad |= {**start, "DeferralWindow": draft.read("deferral_window", _time) or "0"}
    return ad | _retries(draft, ad)


def _start(draft: Draft) -> dict[str, str]:
    """When the job may start. A schedule takes the place of `deferral_time`."""
    given = [name for name in cron.FIELDS if name in draft.form.commands]
    texts = {name: text for name in given if (text := draft.read(name, partial(_cron_field, name)))}
    if not texts:
        start = draft.read("deferral_time", _time)
        return {"DeferralTime": start} if start else {}
    if "cron_day_of_month" in texts and cron.next_start(texts, draft.submitted_at) is None:
        raise draft.fault(
            "cron_day_of_month", "no month of cron_month has such a day", "Change one of the two."
        )
    return {cron.FIELDS[name][0]: expressions.quoted(text) for name, text in texts.items()}


def _cron_field(command: str, text: str) -> str:
    try:
        cron.values_of(command, words.unquoted(text))
    except ValueError as error:
        raise BadValue.quoting(text, str(error), "Write it as in a crontab: 5, 0-6, */10 or 1,15.") from None
    return words.unquoted(text)


def _time(text: str) -> str:
    expression = expressions.canonical(text)
    if not expressions.references(expression):
        expressions.seconds(text)
    return expression


def _retries(draft: Draft, ad: Mapping[str, str]) -> dict[str, str]:
    """`max_retries` and its kin, as the attributes that condor_submit makes of them."""
    most = draft.read("max_retries", expressions.integer)
    success = draft.read("success_exit_code", expressions.integer)
    until = draft.read("retry_until", _stop_condition)
    if most is None and success is None and until is None:
        return {}
    folded = {"JobMaxRetries": str(_DEFAULT_MAX_RETRIES if most is None else most)}
    if success is not None:
        folded["JobSuccessExitCode"] = str(success)
    succeeded = f"ExitCode =?= {'0' if success is None else 'JobSuccessExitCode'}"
    clauses = filter(None, ["NumJobCompletions > JobMaxRetries", succeeded, until, ad.get("OnExitRemove")])
    return folded | {
        "OnExitRemove": expressions.either(*clauses),
        "OnExitHold": ad.get("OnExitHold", "false"),
    }


def _stop_condition(text: str) -> str:
    expression = expressions.canonical(text)
    is_exit_code = not expressions.references(expression) and expressions.is_integer(text)
    return f"ExitCode =?= {expressions.integer(text)}" if is_exit_code else expression
