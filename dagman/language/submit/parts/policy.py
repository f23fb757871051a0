"""The parts of a job that follow from its ad: first resources, and what engine and worker watch for."""

import signal
from collections.abc import Mapping

from dagman.job import ClusterLimits, Policy, Resources, Supervision
from dagman.language import cron
from dagman.language.submit import expressions, words
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.parts import chirp, program, requests
from dagman.language.submit.parts.attributes import attributes, from_commands
from dagman.language.submit.parts.draft import Draft
from dagman.language.submit.parts.tracking import TEMPORARY_FILES, file_names, temporary_file_names

_NEVER = ("false", "0", "undefined")
# Each attribute that the engine evaluates, with the texts that ask nothing of it.
_CHECKS = {
    "onexitremove": ("true", "1", "undefined"),
    "onexithold": _NEVER,
    "periodichold": _NEVER,
    "periodicrelease": _NEVER,
    "periodicremove": _NEVER,
    "isnoopjob": _NEVER,
    "deferraltime": ("undefined",),
    **{attribute.lower(): ("undefined",) for attribute, _, _ in cron.FIELDS.values()},
}
_USAGE = {
    "cpususage",
    "diskusage",
    "diskusage_raw",
    "imagesize",
    "imagesize_raw",
    "memoryusage",
    "proportionalsetsizekb",
    "remotesyscpu",
    "remoteusercpu",
    "residentsetsize",
    "residentsetsize_raw",
}


def resources(draft: Draft) -> Resources:
    stated = draft.part(requests.stated)
    reads_ad = any(isinstance(quantity, str) for quantity in stated.values())
    return requests.first_values(stated, draft.part(attributes) if reads_ad else {})


def policy(draft: Draft) -> Policy | None:
    held = bool(draft.read("hold", expressions.boolean))
    sizes = draft.part(_memory_retries)
    disk_sizes = draft.part(_disk_retries)
    has_any = bool(held or sizes or disk_sizes or draft.part(_checks))
    has_any = has_any or bool(draft.part(chirp.rights))  # such a job may set its own expressions
    return Policy(held, sizes or (), disk_sizes) if has_any else None


def cluster_limits(draft: Draft) -> ClusterLimits | None:
    limits = [max(draft.read(name, expressions.integer) or 0, 0) for name in ("max_materialize", "max_idle")]
    return ClusterLimits(*limits) if any(limits) else None


def _disk_retries(draft: Draft) -> tuple[int, ...]:
    """As under HTCondor, they count only beside request_disk."""
    if not (draft.text("retry_request_disk") or requests.later_sizes(draft.text("request_disk"))):
        return ()
    first_kib = draft.part(resources).disk_kib
    return requests.disk_retries(draft, first_kib, draft.part(attributes)) if first_kib else ()


def _memory_retries(draft: Draft) -> tuple[int, ...] | None:
    """None if the job does not ask for them."""
    has_command = any(draft.text(f"retry_request_memory{ending}") for ending in ("", "_increase", "_max"))
    if not (has_command or requests.later_sizes(draft.text("request_memory"))):
        return None
    return requests.memory_retries(draft, draft.part(resources).memory_mib, draft.part(attributes))


def _checks(draft: Draft) -> list[str]:
    """The expressions that the engine has to evaluate."""
    is_overridden = any(f"my.{name}" in draft.table for name in _CHECKS)
    ad = draft.part(attributes if is_overridden else from_commands)
    return [text for name, text in ad.items() if text not in _CHECKS.get(name.lower(), (text,))]


def _reads_usage(checks: list[str], ad: Mapping[str, str]) -> bool:
    """Follows the job's own attributes, as in `+TooBig = MemoryUsage > 100`."""
    unread = {name.lower(): text for name, text in ad.items()}
    texts = list(checks)
    while texts:
        names = expressions.references(texts.pop())
        if names & _USAGE:
            return True
        texts += [unread.pop(name) for name in names if name in unread]
    return False


def supervision(draft: Draft) -> Supervision:
    def seconds(text: str) -> float:
        expression = expressions.canonical(text)
        amount = (
            expressions.amount(expression, draft.part(attributes))
            if expressions.references(expression)
            else None
        )
        return expressions.seconds(text if amount is None else str(amount))

    checks = draft.part(_checks)
    enforces_disk = bool(draft.part(_disk_retries))
    graces = [draft.read(command, seconds) for command in ("job_max_vacate_time", "kill_sig_timeout")]
    on_removal = draft.read("remove_kill_sig", _signal)
    is_scheduler_job = on_removal and draft.part(program.universe) == "scheduler"
    return Supervision(
        kill_signal=(on_removal if is_scheduler_job else draft.read("kill_sig", _signal))
        or signal.SIGTERM.value,
        kill_grace_seconds=next((grace for grace in graces if grace is not None), None),
        execute_seconds=draft.read("allowed_execute_duration", seconds),
        job_seconds=draft.read("allowed_job_duration", seconds),
        checkpoint_exit_code=draft.read("checkpoint_exit_code", expressions.integer),
        enforce_memory=draft.part(_memory_retries) is not None,
        enforce_disk=enforces_disk,
        report_usage=enforces_disk or (bool(checks) and _reads_usage(checks, draft.part(attributes))),
        expected_outputs=_expected_outputs(draft),
        fork_server=bool(draft.read("dag_fork_server", expressions.boolean)),
        chirp=draft.part(chirp.rights),
        chirp_folders=draft.part(chirp.folders),
    )


def _expected_outputs(draft: Draft) -> tuple[str, ...]:
    """Temporary files are among them, so that a file of the user's under such a name is kept, and never deleted."""
    listed = draft.read("dag_expected_outputs", words.quoted_words) or ()
    if not (temporary := draft.read(TEMPORARY_FILES, temporary_file_names)):
        return tuple(listed)
    resumed = draft.read("dag_outputs", file_names) or ()
    return (*listed, *(name for name in temporary if name not in listed and name not in resumed))


def _signal(text: str) -> int:
    name = words.unquoted(text).upper()
    for known in signal.Signals:
        if name in (known.name, known.name[3:], str(known.value)):
            return known.value
    raise BadValue.quoting(text, "is no signal", "Give a name such as SIGTERM, or its number.")
