"""What a job asks of its GPUs, as the attributes that condor_submit makes of it."""

import re

from dagman.language.submit import expressions
from dagman.language.submit.parts import requests
from dagman.language.submit.parts.draft import Draft

_VERSION = re.compile(r"([0-9]{1,6})(?:\.([0-9]{1,2}))?")


def _memory(text: str) -> str:
    return str(expressions.size(text, expressions.MIB) or expressions.canonical(text))


def _runtime(text: str) -> str:
    """12.1 is written as 12010."""
    if not (found := _VERSION.fullmatch(text)) or int(found[1]) > 1000:
        return expressions.canonical(text)
    return str(int(found[1]) * 1000 + int(found[2] or 0) * 10)


# For each command: what reads it, the job's attribute, and how a card's property must compare with that.
_BOUNDS = {
    "gpus_minimum_capability": (expressions.canonical, "GPUsMinCapability", "Capability", ">="),
    "gpus_maximum_capability": (expressions.canonical, "GPUsMaxCapability", "Capability", "<="),
    "gpus_minimum_memory": (_memory, "GPUsMinMemory", "GlobalMemoryMb", ">="),
    "gpus_minimum_runtime": (_runtime, "GPUsMinRuntime", "MaxSupportedVersion", ">="),
}


def gpu_attributes(draft: Draft) -> dict[str, str]:
    """A bound gives way to a `require_gpus` that speaks of the same property."""
    if "request_gpus" not in draft.form.commands:
        return {}
    required = draft.read("require_gpus", expressions.canonical)
    spoken_of = expressions.references(required) if required else frozenset()
    ad, clauses = {}, [f"({required})"] if required else []
    for command, (read, attribute, card_property, comparison) in _BOUNDS.items():
        if bound := draft.read(command, read):
            ad[attribute] = bound
            if card_property.lower() not in spoken_of:
                clauses.append(f"{card_property} {comparison} {attribute}")
    if not (clauses and draft.part(requests.stated)["RequestGPUs"]):
        return {}
    return ad | {"RequireGPUs": required if required and len(clauses) == 1 else " && ".join(clauses)}
