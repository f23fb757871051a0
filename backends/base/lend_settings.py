"""The setting `lend`, of `[local]` and of SSH hosts. A run without it imports nothing of lending."""

from collections.abc import Mapping
from typing import Any

from dagman.common.tables import read_table, required


def read_lend(value: Any) -> dict[str, Any] | None:
    from dagman._backends.worker.lending.conditions import READERS, USUAL

    if isinstance(value, bool):
        return dict(USUAL) if value else None
    return read_table(required(value, isinstance(value, Mapping)), "lend", READERS)


def promised_attributes(lend: Mapping[str, Any] | None) -> dict[str, str]:
    """For the ad of a local pool, which is matched before its state is known: what holds whenever a job starts."""
    if lend is None:
        return {}
    from dagman._backends.worker.lending.conditions import machine_attributes

    return machine_attributes("Unclaimed", lend.get("keyboard_idle", 0), lend.get("other_load"))
