"""What a held job's ad tells: whether it had failed by itself, and whether a policy will release or remove it."""

import time
from collections.abc import Mapping

from dagman._backends.htcondor.log import Record
from dagman.backend import HoldCode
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


def own_failure(ad: Record) -> str:
    """HTCondor blames the missing outputs of a job that failed before it could make them."""
    if ad.get("HoldReasonCode") != HoldCode.OUTPUT_TRANSFER:
        return ""
    if ad.get("ExitBySignal"):
        return f"killed by signal {ad.get('ExitSignal', 1)}"
    expected = (None, 0, ad.get("JobSuccessExitCode"), ad.get("SuccessCheckpointExitCode"))
    return "" if ad.get("ExitCode") in expected else f"exit {ad['ExitCode']}"


def _text(value: str | int | float) -> str:
    """condor_q's JSON has an expression as the string "/Expr(...)/"."""
    if isinstance(value, str) and value.startswith("/Expr(") and value.endswith(")/"):
        return value[len("/Expr(") : -len(")/")]
    return literal(value)
