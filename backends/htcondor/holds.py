"""Whether a held job's policy, or the pool's, will release or remove it without the user."""

import time
from collections.abc import Mapping

from backends.htcondor.log import Record
from dagman.jobad import clears_in_time
from dagman.language.classad import Ad, literal

POOL_POLICY = {"PeriodicRelease": "SYSTEM_PERIODIC_RELEASE", "PeriodicRemove": "SYSTEM_PERIODIC_REMOVE"}


def may_clear(ad: Record, configuration: Mapping[str, str]) -> bool:
    texts = {name: _text(value) for name, value in ad.items() if isinstance(value, str | int | float)}
    for attribute, setting in POOL_POLICY.items():
        named = configuration.get(f"{setting}_NAMES", "").upper().replace(",", " ").split()
        settings = [setting, *(f"{setting}_{name}" for name in named)]
        rules = [texts.get(attribute, "false"), *filter(None, map(configuration.get, settings))]
        texts[attribute] = " || ".join(f"ifThenElse(({rule}) ?: false, true, false)" for rule in rules)
    return clears_in_time(Ad(texts), time.time(), releasable=True)


def _text(value: str | int | float) -> str:
    """condor_q's JSON has an expression as the string "/Expr(...)/"."""
    if isinstance(value, str) and value.startswith("/Expr(") and value.endswith(")/"):
        return value[len("/Expr(") : -len(")/")]
    return literal(value)
