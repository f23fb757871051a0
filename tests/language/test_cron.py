"""The times that a job's `cron_` commands give."""

from datetime import datetime

import pytest

from dagman.language import cron

NOW = datetime(2027, 1, 29, 10, 30)  # a Friday


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"minute": "*"}, (2027, 1, 29, 10, 31)),
        ({"minute": "30"}, (2027, 1, 29, 11, 30)),
        ({"minute": "1-10/3", "hour": "0, 9"}, (2027, 1, 30, 0, 3)),
        ({"day_of_week": "7"}, (2027, 1, 31)),
        ({"day_of_month": "15"}, (2027, 2, 15)),
        ({"day_of_month": "15", "day_of_week": "1"}, (2027, 2, 1)),
        ({"day_of_month": "29", "month": "2"}, (2028, 2, 29)),
        ({"day_of_month": "30", "month": "2"}, None),
    ],
)
def test_the_next_start(fields, start):
    texts = {f"cron_{name}": text for name, text in fields.items()}
    assert cron.next_start(texts, NOW.timestamp()) == (start and datetime(*start).timestamp())


@pytest.mark.parametrize("text", ["noon", "24", "5-1", "*/0", "1-2/5", "1,,2"])
def test_a_schedule_that_would_be_misread_is_refused(text):
    with pytest.raises(ValueError, match=r"is no|has no"):
        cron.values_of("cron_hour", text)
