"""The parts of a job that say what it asks of a machine."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from dagman.job import Resources
from dagman.language.submit import expressions, limits
from dagman.language.submit.bad_value import BadValue
from dagman.language.submit.expressions import KIB, MIB
from dagman.language.submit.parts.draft import Draft

_DEFAULT_MEMORY_MIB = 128  # HTCondor's, from which a retry grows if the job asked for none
_NEW_JOB = dict.fromkeys(("NumJobStarts", "NumJobCompletions", "NumRestarts", "NumSystemHolds"), "0")


class _ResourceCommand(NamedTuple):
    command: str
    attribute: str
    unit: int | None
    least: int


_REQUESTS = (  # in the order of `Resources`
    _ResourceCommand("request_cpus", "RequestCpus", None, 1),
    _ResourceCommand("request_memory", "RequestMemory", MIB, 0),
    _ResourceCommand("request_disk", "RequestDisk", KIB, 0),
    _ResourceCommand("request_gpus", "RequestGPUs", None, 0),
)
REQUEST_ATTRIBUTES = frozenset(request.attribute.lower() for request in _REQUESTS)


def later_sizes(text: str) -> str:
    """Of a request such as `1GB, 4GB`, which stands for a request and its `retry_request_` command."""
    first, _, rest = text.partition(",")
    return rest.strip() if rest and expressions.size(first.strip(), MIB) is not None else ""


def _first_quantity(unit: int | None, text: str) -> int | str:
    return _quantity(unit, text.partition(",")[0].strip() if unit and later_sizes(text) else text)


def _quantity(unit: int | None, text: str) -> int | str:
    """A number of units, or the canonical text of an expression that depends on attributes."""
    if unit and (size := expressions.size(text, unit)) is not None:
        return size
    try:
        expression = expressions.canonical(text)
    except BadValue:
        expression = "error"
    if expression == "undefined":
        return 0
    if expression.isdecimal():
        return int(expression)
    if expressions.references(expression):
        return expression
    amount = expressions.amount(expression)
    if amount is None or amount < 0:
        hint = f"Give a number{', a size such as 2GB,' if unit else ''} or a ClassAd expression."
        raise BadValue.quoting(text, "is not an amount", hint)
    return amount


def stated(draft: Draft) -> dict[str, int | str]:
    """Each request by its attribute's name."""
    requests = {}
    for request in _REQUESTS:
        quantity = draft.read(request.command, partial(_first_quantity, request.unit)) or 0
        if isinstance(quantity, str):
            draft.needs_match = True
        requests[request.attribute] = quantity if isinstance(quantity, str) else max(quantity, request.least)
    return requests


def first_values(requests: Mapping[str, int | str], attributes: Mapping[str, str]) -> Resources:
    """What the requests come to before the job has run, as far as the job alone decides."""
    amounts = []
    for request in _REQUESTS:
        quantity = requests[request.attribute]
        if isinstance(quantity, str):
            ad = {**_NEW_JOB, **attributes, **{name: str(value) for name, value in requests.items()}}
            quantity = max(expressions.amount(quantity, ad) or 0, request.least)
        amounts.append(quantity)
    return Resources(*amounts)


def disk_retries(draft: Draft, first_kib: int, attributes: Mapping[str, str]) -> tuple[int, ...]:
    """The rising sizes to try after each kill for disk."""
    sizes = [first_kib]

    def listed(text: str) -> bool:
        for item in [text] if "(" in text else text.split(","):
            quantity = _quantity(KIB, item.strip())
            ad = {**_NEW_JOB, **attributes, **dict.fromkeys(("RequestDisk", "DiskUsage"), str(sizes[-1]))}
            size = quantity if isinstance(quantity, int) else expressions.amount(quantity, ad)
            if size is None:
                raise BadValue.quoting(item, "gives no size", "Use RequestDisk and numbers in it.")
            if size > sizes[-1]:
                sizes.append(size)
        return True

    if not draft.read("request_disk", lambda text: later_sizes(text) and listed(later_sizes(text))):
        draft.read("retry_request_disk", listed)
    return tuple(sizes[1:])


def memory_retries(draft: Draft, first_mib: int, attributes: Mapping[str, str]) -> tuple[int, ...]:
    """The rising sizes to try after each kill for memory."""
    sizes = [first_mib or _DEFAULT_MEMORY_MIB]

    def after_kill(quantity: int | str) -> int:
        if isinstance(quantity, int):
            return quantity
        ad = {**_NEW_JOB, **attributes, **dict.fromkeys(("RequestMemory", "MemoryUsage"), str(sizes[-1]))}
        if (amount := expressions.amount(quantity, ad)) is None:
            raise BadValue.quoting(quantity, "gives no size", "Use RequestMemory and numbers in it.")
        return amount

    def listed(text: str) -> bool:
        for item in [text] if "(" in text else text.split(","):
            if (size := after_kill(_quantity(MIB, item.strip()))) > sizes[-1]:
                sizes.append(size)
        return True

    def increased(text: str) -> bool:
        step = _quantity(MIB, text)
        while len(sizes) < limits.MEMORY_STEPS:
            size = sizes[-1] + step if isinstance(step, int) else after_kill(step)
            size = min(size, most or size)
            if size <= sizes[-1]:
                return True
            sizes.append(size)
            if not most:
                return True
        raise BadValue(f"this takes more than {limits.MEMORY_STEPS:,} steps", "Increase by more at a time.")

    most = draft.read("retry_request_memory_max", lambda text: after_kill(_quantity(MIB, text)))
    is_given = (
        draft.read("request_memory", lambda text: later_sizes(text) and listed(later_sizes(text)))
        or draft.read("retry_request_memory", listed)
        or draft.read("retry_request_memory_increase", increased)
    )
    if not is_given and most and most > sizes[-1]:
        sizes.append(most)
    return tuple(sizes[1:])
