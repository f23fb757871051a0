"""Run a command with a folder that Slurm's jobs see as another NFS client would. Needs root on Debian.

python -m tests.backends.slurm.lagging contract
python -m tests.backends.slurm.lagging kills --kills 50 --pause 2
python -m tests.backends.slurm.lagging --manager-lags contract

Further words go to pytest, or to tests.campaign.kills.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.backends.slurm.clusters import BED
from tests.waiting import until

LAGGY = BED.with_name("laggy")
# The command has a mount namespace of its own, where the same path leads to the other view.
_IN_OTHER_VIEW = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'


def run(check: str, words: Sequence[str], delay: float = 3, manager_lags: bool = False) -> int:
    """The exit code of the check. After a failure its files are left."""
    top = Path(tempfile.mkdtemp(prefix="lagging-"))
    shared, other, ledgers = top / "shared", top / "other", top / "ledgers"
    for folder in (shared, other, ledgers):
        folder.mkdir()
    commands = {
        "contract": [
            "pytest",
            str(Path(__file__).with_name("test_contract.py")),
            f"--basetemp={shared}/tests",
        ],
        "kills": ["tests.campaign.kills", "--backend=slurm", f"--folder={shared}", f"--ledgers={ledgers}"],
    }
    backing, lagging = (shared, other) if manager_lags else (other, shared)
    subprocess.run([LAGGY, "mount", backing, lagging, str(delay)], check=True)
    try:
        command = [sys.executable, "-m", *commands[check], *words]
        in_other_view = ["unshare", "--mount", "sh", "-c", _IN_OTHER_VIEW, "-", other, shared]
        code = subprocess.run([*in_other_view, *command], cwd=BED.parents[2]).returncode
    finally:
        until(lambda: subprocess.run([LAGGY, "umount", lagging], capture_output=True).returncode == 0)
    if code == 0:
        shutil.rmtree(top)
    return code


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--delay", type=float, default=3, help="in seconds")
    parser.add_argument("--manager-lags", action="store_true", help="and the jobs see the folder directly")
    parser.add_argument("check", choices=("contract", "kills"))
    parser.add_argument("words", nargs=argparse.REMAINDER)
    sys.exit(run(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
