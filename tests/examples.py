"""Running the commands that a page of the manual, or an example's README, shows."""

import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def shell_blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)


def run_shell(script, folder):
    ended = subprocess.run(
        ["bash", "-e", "-c", script], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


def run_example(name, folder):
    """Copy an example, run what its README says, and return all that was printed."""
    shutil.copytree(ROOT / "examples" / "dags" / name, folder, dirs_exist_ok=True)
    return run_shell("\n".join(shell_blocks(folder / "README.md")), folder)
