"""Jobs against machines: whether one fits, how well, and what it is given there."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dagman.backend import Launch
from dagman.common.problems import DagmanError, printable
from dagman.job import NOTHING, Job, Resources
from dagman.jobad import UNSTATED_DISK_KIB, UNSTATED_MEMORY_MIB, job_ad
from dagman.language import classad
from dagman.language.classad import ERROR, UNDEFINED, Ad, ClassAdSyntaxError, Expr, literal
from dagman.language.classad.lexer import tokenize, unquoted
from dagman.language.classad.spelling import expression_of, unparse_for_ad_file, unparse_for_string
from dagman.language.classad.tree import Constant, attribute_reads
from dagman.language.platforms import platform_attributes

# For each field of Resources: the machine's attribute, the submit command, and the unit.
_RESOURCES = (
    ("Cpus", "request_cpus", "CPUs"),
    ("Memory", "request_memory", "MiB of memory"),
    ("Disk", "request_disk", "KiB of disk"),
    ("GPUs", "request_gpus", "GPUs"),
)
_SLOTLESS_UNIVERSES = ("local", "scheduler", "script", "data")
_OF_LENT_HOSTS = ("keyboardidle", "loadavg")
_MEMORY_STEP_MIB = 128
_DISK_STEP_KIB = 1024

# A macro that is never closed matches to the end, so that it is scanned only once.
_MACRO = (
    r"(?s)\$\$\((?:\[(?P<expression>.*?)(?:\]|\Z)|(?P<name>[\w.]+)(?::(?P<default>[^)]*))?)(?P<end>\)|\Z)"
)
_BREAK = "\0"  # stands between the items of a list, none of which can hold it
_EMPTY = "\ud800"  # stands for an item that was empty from the start; no file can hold it
_SCRATCH_MARK = "#CoNdOrScRaTcHdIr#"  # HTCondor's own; the worker replaces it in the environment
_SHOWN_LENGTH = 200
_SHOWN_VALUES = 6
_SHOWN_CLAUSES = 30


class UnsettledMacro(DagmanError):
    """A `$$()` or a request has no value on this machine. HTCondor holds such a job."""


def machine_ad(
    *,
    name: str,
    cpus: int,
    memory_mib: int,
    disk_kib: int,
    gpus: int,
    system: str,
    machine: str,
    extra: Mapping[str, str] = NOTHING,
    os_release: Mapping[str, str] = NOTHING,
) -> Ad:
    """A whole machine. `system` and `machine` are as uname gives them, `os_release` is /etc/os-release, and
    `extra` is ClassAd text that is laid over the rest."""
    values: dict[str, object] = {
        "MyType": "Machine",
        "Name": f"slot1@{name}",
        "Machine": name,
        "FileSystemDomain": name,
        "UidDomain": name,
        "HasFileTransfer": True,
        "HasJobDeferral": True,
        "HasSelfCheckpointTransfers": True,
        "SlotID": 1,
        "SlotType": "Partitionable",
        "PartitionableSlot": True,
        "DetectedCpus": cpus,
        "DetectedMemory": memory_mib,
        **platform_attributes(system, machine, os_release),
    }
    for (attribute, _, _), amount in zip(_RESOURCES, (cpus, memory_mib, disk_kib, gpus), strict=True):
        values |= dict.fromkeys((attribute, f"Total{attribute}", f"TotalSlot{attribute}"), amount)
    return Ad({**{attribute: literal(value) for attribute, value in values.items()}, **extra})


def mismatch(
    launch: Launch, machine: Ad, *, ignore_requirements: bool = False, table: str = "local"
) -> str | None:
    """Why the job can never run on this machine, and what to do about it; None if it can.
    `table` is the one of dagman.toml that describes the machine."""
    job = launch.job
    reasons: list[str] = []
    if job.universe not in _SLOTLESS_UNIVERSES:
        try:
            request = _request(launch, machine) if job.needs_match else job.resources
        except UnsettledMacro as error:
            return str(error)
        reasons += _excesses(request, machine)
        if request.gpus and not (reasons or ignore_requirements):
            reasons += _unsuitable_gpus(launch, machine, request.gpus)
    if not ignore_requirements and _states(launch, "requirements"):
        reasons += _failing_clauses(job_ad(launch), machine, table)
    return " Besides, ".join(reasons) if reasons else None


def suitable_gpus(launch: Launch, machine: Ad) -> tuple[str, ...] | None:
    """The ids of the cards that meet the job's require_gpus. None if it has none, or they are not known."""
    if not (_states(launch, "requiregpus") and "AvailableGPUs" in machine):
        return None
    ad = job_ad(launch)
    constraint = ad.lookup("requiregpus")
    assert constraint
    return tuple(
        str(card.evaluate("Id"))
        for card in _cards(machine)
        if classad.is_true(classad.evaluate(constraint, card, ad))
    )


def rank(launch: Launch, machine: Ad) -> float:
    """How much the job likes this machine: higher is better, and 0 where Rank is no number."""
    value = job_ad(launch).evaluate("Rank", machine) if _states(launch, "rank") else 0
    return float(value) if isinstance(value, (int, float)) and not math.isnan(value) else 0.0


def settle(launch: Launch, machine: Ad) -> Launch:
    """The launch as it runs on this machine, with its requests as numbers and every `$$()` replaced."""
    job = launch.job
    if not job.needs_match:
        return launch
    request = _request(launch, machine)
    slot = slot_ad(machine, request)
    # A job that is told $$(Memory) must be free to use it all. Its ad still says what it asked for.
    granted = request._replace(memory_mib=_amount(slot, "Memory") if request.memory_mib else 0)
    asked = {
        f"Request{name}": str(amount)
        for (name, _, _), amount in zip(_RESOURCES, request, strict=True)
        if amount
    }
    settled = _MatchMacros(job_ad(launch), slot).in_job(job)
    settled.attributes = Ad({**settled.attributes, **asked}).texts()
    settled.resources, settled.needs_match = granted, False
    return replace(launch, job=settled)


def slot_ad(machine: Ad, request: Resources) -> Ad:
    """The part of a machine that a request is given. Memory and disk are rounded up as HTCondor does."""
    slot = Ad({"DynamicSlot": "true", "PartitionableSlot": "undefined", "SlotType": '"Dynamic"'}, machine)
    rounded = request._replace(
        memory_mib=math.ceil((request.memory_mib or UNSTATED_MEMORY_MIB) / _MEMORY_STEP_MIB)
        * _MEMORY_STEP_MIB,
        disk_kib=math.ceil((request.disk_kib or UNSTATED_DISK_KIB) / _DISK_STEP_KIB) * _DISK_STEP_KIB,
    )
    for (name, _, _), asked, offered in zip(_RESOURCES, request, rounded, strict=True):
        share = max(asked, min(offered, _amount(machine, name)))
        slot.set(name, share)
        slot.set(f"TotalSlot{name}", share)
    return slot


def _states(launch: Launch, key: str) -> bool:
    return key in map(str.lower, launch.job.attributes) or key in map(str.lower, launch.history)


def _amount(machine: Ad, name: str) -> int:
    value = machine.evaluate(name)
    return int(value) if isinstance(value, (int, float)) and math.isfinite(value) else 0


def _request(launch: Launch, machine: Ad) -> Resources:
    ad = job_ad(launch)
    amounts = []
    for (name, command, _), amount in zip(_RESOURCES, launch.job.resources, strict=True):
        key = f"request{name.lower()}"
        value = ad.evaluate(key, machine) if _states(launch, key) else amount
        if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            account = _account(ad.lookup(key) or expression_of(value), ad, machine)
            raise UnsettledMacro(f"{command} must give a number, 0 or more, but {account}. Change {command}.")
        amounts.append(math.ceil(value))
    return Resources(*amounts)


def _excesses(request: Resources, machine: Ad) -> Iterator[str]:
    for index, amount in enumerate(request):
        name, command, unit = _RESOURCES[index]
        if amount and amount > (most := _amount(machine, name)):
            yield (
                f"the job asks for {amount:,} {unit if amount > 1 else unit.removesuffix('s')}, but "
                f"{_machine_name(machine)} has {f'only {most:,}' if most else 'none'}. "
                f"Lower {command}, or run it on a larger machine."
            )


def _cards(machine: Ad) -> list[Ad]:
    listed = machine.evaluate("AvailableGPUs")
    return (
        [Ad(card.texts()) for card in listed if isinstance(card, Ad)]
        if isinstance(listed, list | tuple)
        else []
    )


def _unsuitable_gpus(launch: Launch, machine: Ad, count: int) -> Iterator[str]:
    suitable = suitable_gpus(launch, machine)
    if suitable is None or len(suitable) >= count:
        return
    ad = job_ad(launch)
    constraint = ad.lookup("requiregpus")
    unsuitable = [card for card in _cards(machine) if card.evaluate("Id") not in suitable]
    if constraint and unsuitable:
        yield (
            f"it needs {count} of the GPUs of {_machine_name(machine)} to suit it, and {len(suitable) or 'none'} "
            f"{'do' if len(suitable) > 1 else 'does'}: {_account(constraint, unsuitable[0], ad)}. "
            "Change require_gpus or its gpus_ commands, or pass --ignore-requirements to run it anyway."
        )


def _failing_clauses(ad: Ad, machine: Ad, table: str) -> Iterator[str]:
    requirements = ad.lookup("requirements")
    if not requirements or classad.is_true(ad.evaluate("Requirements", machine)):
        return
    clauses = classad.clauses(requirements)
    failing = [each for each in clauses if not classad.is_true(classad.evaluate(each, ad, machine))]
    accounts = [_account(clause, ad, machine) for clause in failing[:_SHOWN_CLAUSES] or [requirements]]
    accounts += [f"and {len(failing) - _SHOWN_CLAUSES} more"] if len(failing) > _SHOWN_CLAUSES else []
    mends = dict(
        filter(None, (_mending_attribute(clause, ad, machine) for clause in failing[:_SHOWN_CLAUSES]))
    )
    measured = [name for name in mends if name.lower() in _OF_LENT_HOSTS]
    stated = ", ".join(f"{name} = {value}" for name, value in mends.items() if name not in measured)
    yield (
        f"its requirements do not match {_machine_name(machine)}: {'; '.join(accounts)}. "
        + (
            f"If the machine has them, say so under [{table}] in dagman.toml: attributes = {{ {stated} }}. "
            * bool(stated)
        )
        + f"Only an SSH host with `lend` in dagman.toml has {' and '.join(measured)}. " * bool(measured)
        + 'Change the requirements, as by a rule with set = { requirements = "true" }, '
        "or pass --ignore-requirements to run it anyway."
    )


def _mending_attribute(clause: Expr, ad: Ad, machine: Ad) -> tuple[str, str] | None:
    """An attribute that the machine does not state, and a value for it that would meet the clause."""
    pending, values = [clause], ["true", "false"]
    while pending:
        part = pending.pop()
        if isinstance(part, Constant) and isinstance(part.value, str | int | float):
            values.append(literal(part.value))
            if isinstance(part.value, int | float) and not isinstance(part.value, bool):
                values.append(literal(part.value + 1))
        pending += part.parts()
    for read in attribute_reads(clause):
        if classad.evaluate(read, ad, machine) is UNDEFINED:
            # `true` passes for the number 1, so the clause's own values come first.
            for value in [*values[2:][:_SHOWN_VALUES], *values[:2]]:
                if classad.is_true(classad.evaluate(clause, ad, Ad({read.name: value}, machine))):
                    return read.name, _shown(value)
    return None


def _account(expr: Expr, ad: Ad, machine: Ad) -> str:
    """An expression, its value, and the values of the attributes that it reads."""

    def told(part: Expr) -> str:
        value = literal(classad.evaluate(part, ad, machine))
        return f"{_shown(classad.unparse(part))} is {_shown(value)}"

    reads = {classad.unparse(read).lower(): read for read in attribute_reads(expr) if read is not expr}
    values = ", ".join(map(told, [*reads.values()][:_SHOWN_VALUES]))
    return f"{told(expr)}, where {values}" if values else told(expr)


def _machine_name(machine: Ad) -> str:
    name = machine.evaluate("Machine")
    return _shown(name) if isinstance(name, str) else "this machine"


def _shown(text: str) -> str:
    return printable(text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "...")


class _MatchMacros:
    """Replaces `$$(Name)`, `$$(Name:default)` and `$$([expression])` for one job in one slot."""

    def __init__(self, ad: Ad, slot: Ad) -> None:
        self.ad, self.slot = ad, slot

    def in_job(self, job: Job) -> Job:
        transfer = job.transfer
        return replace(
            job,
            executable=self.in_text(job.executable),
            arguments=self.in_list(job.arguments, " ", r"\s+"),
            folder=self.in_text(job.folder),
            environment={name: self.in_text(value) for name, value in job.environment.items()},
            input=job.input and self.in_text(job.input),
            output=job.output and self.in_text(job.output),
            error=job.error and self.in_text(job.error),
            transfer=transfer._replace(
                inputs=self.in_files(transfer.inputs),
                outputs=transfer.outputs and self.in_files(transfer.outputs),
                checkpoint_files=transfer.checkpoint_files and self.in_files(transfer.checkpoint_files),
                remaps=tuple((self.in_text(old), self.in_text(new)) for old, new in transfer.remaps),
                destination=transfer.destination and self.in_text(transfer.destination),
                common_inputs=self.in_files(transfer.common_inputs),
            ),
            container=job.container and job.container._replace(image=self.in_text(job.container.image)),
            attributes={name: self.in_attribute(text) for name, text in job.attributes.items()},
        )

    def in_text(self, text: str) -> str:
        return re.sub(_MACRO, self.value, text) if "$$(" in text else text

    def in_files(self, files: Sequence[str]) -> tuple[str, ...]:
        return self.in_list(files, ",", r"\s*,\s*")

    def in_list(self, items: Sequence[str], separator: str, separators: str) -> tuple[str, ...]:
        """HTCondor replaces first and splits afterwards, so a macro may span items, and give any number."""

        def pieces(found: re.Match[str]) -> str:
            return re.sub(separators, _BREAK, self.value(found, separator)) if found["end"] else found[0]

        text = re.sub(_MACRO, pieces, _BREAK.join(item or _EMPTY for item in items))
        return tuple("" if item == _EMPTY else item for item in text.split(_BREAK) if item)

    def in_attribute(self, text: str) -> str:
        """A macro can only stand in a string there."""
        if "$$(" not in text:
            return text
        tokens, written = tokenize(text), []
        while (token := next(tokens)).kind != "end":
            written.append(literal(self.in_text(unquoted(token))) if token.kind == "string" else token.text)
        return classad.unparse(classad.parse(" ".join(written)))

    def value(self, found: re.Match[str], separator: str = " ") -> str:
        if not found["end"]:
            return found[0]
        if found["name"]:
            return self.named(found["name"], found["default"] and found["default"].replace(_BREAK, separator))
        return self.computed(found["expression"].replace(_BREAK, separator))

    def named(self, name: str, default: str | None) -> str:
        if name.upper() == "DOLLARDOLLAR":
            return "$$"
        if name.lower() == "condorscratchdir":
            return _SCRATCH_MARK
        value = self.slot.evaluate(name, self.ad)
        if value is not UNDEFINED:
            return value if isinstance(value, str) else unparse_for_ad_file(expression_of(value))
        if default is not None:
            return default
        name = _shown(name)
        hint = (
            f"Write $$([{name}]) for the job's own"
            if name in self.ad
            else f"Give a default, as in $$({name}:none)"
        )
        raise UnsettledMacro(
            f"Cannot expand $$({name}): {_machine_name(self.slot)} has no such attribute. {hint}."
        )

    def computed(self, text: str) -> str:
        start = f"Cannot expand $$ expression ([{_shown(text)}])"
        try:
            expr = classad.parse(text, submit_strings=True)
        except ClassAdSyntaxError as error:
            raise UnsettledMacro(f"{start}: {error.message}. Correct it in the submit file.") from None
        value = classad.evaluate(expr, self.ad, self.slot)
        if value is UNDEFINED or value is ERROR:
            raise UnsettledMacro(
                f"{start}: {_account(expr, self.ad, self.slot)}. Correct it in the submit file."
            )
        return value if isinstance(value, str) else unparse_for_string(expression_of(value))
