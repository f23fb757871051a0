"""Finding a host's GPUs, and showing a job exactly its own, whoever made them."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Any, Sequence

from .processes import read_text

NVIDIA, AMD, INTEL = "nvidia", "amd", "intel"
#: What limits the cards that a program sees. AMD's HIP obeys the first too, counting within the second.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
_NO_INTEL_CARD = "9999"  # an empty mask would show them all
_UUID_LENGTH = 40


@lru_cache(maxsize=None)
def maker(root: str = "") -> str:
    """Whose cards this host has. Drivers count before variables, as a batch system may set those of every maker."""
    if os.path.exists(f"{root}/dev/nvidiactl") or os.path.exists(f"{root}/proc/driver/nvidia"):
        return NVIDIA
    if os.path.exists(f"{root}/dev/kfd"):
        return AMD
    if any(_is_intel(node, root) for node in render_nodes(root)):
        return INTEL
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return NVIDIA
    if "ROCR_VISIBLE_DEVICES" in os.environ or "HIP_VISIBLE_DEVICES" in os.environ:
        return AMD
    return INTEL if "ZE_AFFINITY_MASK" in os.environ else NVIDIA


def find_gpus() -> list[str]:
    """The cards that this process may share out."""
    if maker() == AMD:
        cards = _listed("ROCR_VISIBLE_DEVICES")
        chosen = _listed("HIP_VISIBLE_DEVICES") or _listed("CUDA_VISIBLE_DEVICES")
        return _pick(cards, chosen) or cards if "ROCR_VISIBLE_DEVICES" in os.environ else chosen
    if maker() == INTEL and "ZE_AFFINITY_MASK" in os.environ:
        return [card for card in _listed("ZE_AFFINITY_MASK") if card != _NO_INTEL_CARD]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return _nvidia_uuids()
    cards = _listed("CUDA_VISIBLE_DEVICES")
    if cards and any(name.endswith(("JOB_ID", "JOBID")) for name in os.environ):
        # Where a batch system constrains devices, their numbers start from 0 and would name other cards to Podman.
        return _pick(_nvidia_uuids(), cards) or cards
    return cards


def true_names(cards: Sequence[str]) -> list[str]:
    """For each card a name that is the same in every run, whether it was given by number or by part of its UUID."""
    uuids = _nvidia_uuids() if maker() == NVIDIA and any(len(card) < _UUID_LENGTH for card in cards) else []

    def name_of(card: str) -> str:
        found = _pick(uuids, [card]) or [uuid for uuid in uuids if uuid.startswith(card)]
        return card if card in uuids or len(found) != 1 else found[0]

    return list(map(name_of, cards))


def describe_gpus() -> list[dict[str, Any]]:
    """NVIDIA's cards, each with those of HTCondor's properties that the driver tells."""
    listing = _nvidia_smi(
        "--query-gpu=uuid,compute_cap,memory.total,driver_version,name", "--format=csv,noheader,nounits"
    )
    rows = re.findall(r"^(GPU-\S+), *([^,]*), *([^,]*), *([^,]*), *(.*?) *$", listing, re.M)
    runtime = re.search(r"CUDA Version *: *(\d+)\.(\d+)", _nvidia_smi("--query")) if rows else None
    cards = []
    for uuid, capability, memory, driver, name in rows:
        card: dict[str, Any] = {
            "Id": uuid,
            "DeviceUuid": uuid[4:],
            "DeviceName": name,
            "NvidiaDriver": driver,
        }
        if re.fullmatch(r"\d+\.\d+", capability):
            card["Capability"] = float(capability)
        if memory.isdigit():
            card["GlobalMemoryMb"] = int(memory)
        if runtime:
            card["DriverVersion"] = float(f"{runtime[1]}.{runtime[2]}")
            card["MaxSupportedVersion"] = int(runtime[1]) * 1000 + int(runtime[2]) * 10
        cards.append(card)
    return cards


def variables_for(cards: Sequence[str]) -> dict[str, str]:
    """The variables that show a program these cards and no others."""
    listed = ",".join(cards)
    if maker() == AMD:
        afresh = ",".join(map(str, range(len(cards))))
        return {"ROCR_VISIBLE_DEVICES": listed, "CUDA_VISIBLE_DEVICES": afresh}
    if maker() == INTEL:
        return {"ZE_AFFINITY_MASK": listed or _NO_INTEL_CARD, "CUDA_VISIBLE_DEVICES": listed}
    return {"CUDA_VISIBLE_DEVICES": listed}


def render_nodes(root: str = "") -> list[str]:
    """The devices of AMD's and Intel's cards that this process may open. A batch system may allow only some."""
    nodes = []
    folder = f"{root}/dev/dri"
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if name.startswith("renderD"):
            try:
                os.close(os.open(f"{folder}/{name}", os.O_RDWR))
            except OSError:
                continue
            nodes.append(f"{folder}/{name}")
    return nodes


def _is_intel(node: str, root: str) -> bool:
    return read_text(f"{root}/sys/class/drm/{os.path.basename(node)}/device/vendor").strip() == "0x8086"


def _listed(variable: str) -> list[str]:
    names = (name.strip() for name in os.environ.get(variable, "").split(","))
    return [name for name in names if name[:1].isdigit() or name.startswith(("GPU-", "MIG-"))]


def _pick(cards: list[str], numbers: list[str]) -> list[str]:
    """The cards at these places, or none if one of the places is not there."""
    if all(number.isdigit() and int(number) < len(cards) for number in numbers):
        return [cards[int(number)] for number in numbers]
    return []


def _nvidia_uuids() -> list[str]:
    """By UUID, because CUDA and nvidia-smi number the same cards differently."""
    names = _nvidia_smi("--query-gpu=uuid", "--format=csv,noheader").split()
    return [name for name in names if name.startswith(("GPU-", "MIG-"))]


def _nvidia_smi(*options: str) -> str:
    import subprocess

    try:
        return subprocess.check_output(
            ["nvidia-smi", *options], text=True, stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ""
