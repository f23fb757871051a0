"""Functions of time. An instant is an integer, in seconds since 1970, and a span is a real, in seconds."""

import re
import time
from datetime import datetime

from dagman.language.classad.functions.numbers import as_real, whole
from dagman.language.classad.functions.table import BadArgument, CallSite, a_string, builtin, defined
from dagman.language.classad.values import ERROR, Value

_LONGEST_FORMAT = 1000
_SPAN = r"(?a)\s*(-?)(?:(\d+)[+d]\s*)?(?:(\d+)(?:h|:(?=\d+:))\s*)?(?:(\d+)[:m]\s*)?(?:(\d+(?:\.\d*)?)s?\s*)?"

builtin("time")(lambda site: site.evaluation.now())
builtin("isAbsTime")(lambda value: False)
builtin("isRelTime")(lambda value: False)


def _seconds(value: Value) -> int:
    if isinstance(value, str):
        raise BadArgument
    return whole(as_real(value))


@builtin("formatTime")
def format_time(site: CallSite, instant: Value | None = None, layout: Value = "%c") -> Value:
    if len(a_string(layout)) > _LONGEST_FORMAT:
        return ERROR
    try:
        moment = time.localtime(site.evaluation.now() if instant is None else _seconds(instant))
        return time.strftime(a_string(layout), moment)
    except (OverflowError, OSError, ValueError):
        return ERROR


@builtin("interval")
def interval(value: Value) -> Value:
    span = _seconds(value)
    minutes, seconds = divmod(abs(span), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    text = f"{days}+{hours:02}:{minutes:02}:{seconds:02}".lstrip("0+:") or "0"
    return f"-{text}" if span < 0 else text


@builtin("absTime")
def absolute_time(site: CallSite, value: Value | None = None, zone: Value = 0) -> Value:
    if value is None:
        return site.evaluation.now()
    defined(value, zone)
    try:
        return int(datetime.fromisoformat(value).timestamp()) if isinstance(value, str) else _seconds(value)
    except (OverflowError, ValueError):
        return ERROR


@builtin("relTime")
def relative_time(value: Value) -> Value:
    defined(value)
    if not isinstance(value, str):
        return as_real(value)
    found = re.fullmatch(_SPAN, value.strip().lower())
    if not found:
        return ERROR
    sign, *parts = found.groups()
    seconds = sum(float(part or 0) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True))
    return -seconds if sign else seconds
