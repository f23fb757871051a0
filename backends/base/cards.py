"""What a host's GPUs are like, as attributes of its machine ad."""

from collections.abc import Mapping, Sequence
from typing import Any

from dagman.language.classad import literal

_OWN = ("Id", "DeviceUuid")


def card_attributes(ids: Sequence[str], found: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """`ids` are the cards in use, and `found` is what `describe_gpus` says. Nothing unless all of them are known.

    CUDA and nvidia-smi number the same cards differently, so a number tells only where all the cards are alike."""
    common = {
        name: value
        for name, value in (found[0].items() if found else ())
        if name not in _OWN and all(card.get(name) == value for card in found)
    }
    are_alike = bool(found) and all(card.keys() - _OWN == common.keys() for card in found)
    cards = []
    for wanted in ids:
        card = next((card for card in found if card["Id"].startswith(wanted)), None)
        if not (card or (are_alike and wanted.isdecimal())):
            return {}
        cards.append({**(card or common), "Id": wanted})
    if not cards:
        return {}
    records = ("; ".join(f"{name} = {literal(value)}" for name, value in card.items()) for card in cards)
    shared = {
        name: value for name, value in cards[0].items() if all(card.get(name) == value for card in cards)
    }
    return {
        "AvailableGPUs": "{" + ", ".join(f"[{record}]" for record in records) + "}",
        # Requirements that are older than require_gpus read these.
        **{
            prefix + name: literal(shared[name])
            for name in shared.keys() - _OWN
            for prefix in ("GPUs_", "CUDA")
        },
    }
