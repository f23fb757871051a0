"""The schedule of a job's `cron_` commands, as HTCondor reads it."""

import re
import time
from collections.abc import Mapping

#: Each command with its attribute in the job's ad, and its least and greatest value.
FIELDS = {
    "cron_minute": ("CronMinute", 0, 59),
    "cron_hour": ("CronHour", 0, 23),
    "cron_day_of_month": ("CronDayOfMonth", 1, 31),
    "cron_month": ("CronMonth", 1, 12),
    "cron_day_of_week": ("CronDayOfWeek", 0, 7),
}
_ENTRY = re.compile(r"(?:\*|([0-9]{1,4})(?:-([0-9]{1,4}))?)(?:/([0-9]{1,4}))?")
_DAYS_SEARCHED = 8 * 366  # the longest wait for a 29th of February


def values_of(command: str, text: str) -> list[int]:
    """Raises ValueError. A step keeps the multiples of its number, so that `1-10/3` is 3, 6 and 9."""
    _, least, most = FIELDS[command]
    values: set[int] = set()
    for entry in text.replace(" ", "").split(","):
        if not (found := _ENTRY.fullmatch(entry)):
            raise ValueError("is no list of numbers and ranges")
        first, last, step = int(found[1] or least), int(found[2] or found[1] or most), int(found[3] or 1)
        if not (least <= first <= last and first <= most and step):
            raise ValueError(f"is not within {least} to {most}")
        values.update(value for value in range(first, min(last, most) + 1) if not value % step)
    if not values:
        raise ValueError("has no multiple of its step")
    return sorted({value % 7 for value in values} if command == "cron_day_of_week" else values)


def next_start(texts: Mapping[str, str], after: float) -> float | None:
    """The first whole minute of local time after this one. None if there is none, as on the 30th of February."""
    from datetime import date, datetime, timedelta  # which most runs never need

    minutes, hours, days, months, weekdays = (values_of(name, texts.get(name, "*")) for name in FIELDS)
    if texts.get("cron_day_of_week", "*").strip() == "*":
        weekdays = []
    elif len(days) == 31:  # where both are given, either will do
        days = []
    today = date.fromtimestamp(after)
    for day in (today + timedelta(number) for number in range(_DAYS_SEARCHED)):
        if day.month in months and (day.day in days or day.isoweekday() % 7 in weekdays):
            for hour in hours:
                for minute in minutes:
                    start = time.mktime(datetime(day.year, day.month, day.day, hour, minute).timetuple())
                    if start > after:
                        return start
    return None
