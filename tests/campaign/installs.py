"""The wheel, the sdist and a git URL, each installed outside the checkout and made to run some examples.

    python -m tests.campaign.installs [--python PROGRAM]

All three are of the last commit. It needs the package index and OpenSSH's server, but not root.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.backends.ssh.servers import Server, why_no_server
from tests.examples import ROOT


def run(*command, folder, environment=None):
    ended = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert ended.returncode == 0, f"{command} exited {ended.returncode}:\n{ended.stdout}{ended.stderr}"
    return ended.stdout


def sources(top):
    """What to give pip, by kind. The clone is gone afterwards, so that no installation can rest on it."""
    commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
    run("git", "clone", "--quiet", ROOT, "clone", folder=top)
    run(sys.executable, "-m", "hatchling", "build", "--directory", top / "dist", folder=top / "clone")
    shutil.rmtree(top / "clone")
    (wheel,), (sdist,) = top.glob("dist/*.whl"), top.glob("dist/*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}@{commit}"}


def check(source, python, top, server):
    run(python, "-m", "venv", "venv", folder=top)
    run("venv/bin/pip", "install", "--quiet", source, folder=top)  # without the lock file, as users do
    shutil.copytree(ROOT / "examples", top / "examples")
    environment = {
        "HOME": str(top),
        "PATH": f"{top}/venv/bin:{os.defpath}",
        "DAGMAN_ACCOUNT": f"{top}/account",
    }

    def example(name, script):
        return run("sh", "-ec", script, folder=top / "examples" / name, environment=environment)

    assert example(".", "python -c 'import dagman; print(dagman.__file__)'").startswith(f"{top}/venv/")
    # Stork, the local pool, and the report's style and script.
    assert "s6    7.9 days" in example("dags/demo", "dag submit demo.dag; cat published/report.txt")
    example("dags/demo", "dag report demo.dag; grep -q '<script' *.html")
    # The files that are copied beside a workflow.
    assert "Best: " in example("python", "python sweep.py")
    # The worker, sent to a host.
    settings = server.settings(node="shared_filesystem = false\nattributes = { Speed = 1 }")
    (top / "examples/dags/ssh/dagman.toml").write_text(settings)
    assert "78498" in example("dags/ssh", "dag submit --backend ssh primes.dag; cat total.txt")


def campaign(python, top):
    server = Server(top / "server").start()
    try:
        for kind, source in sources(top).items():
            (top / kind).mkdir()
            check(source, python, top / kind, server)
            print("held  ", kind, flush=True)
    finally:
        server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default=sys.executable, help="the one to install for")
    asked = parser.parse_args()
    if why := why_no_server():
        sys.exit(why)
    with tempfile.TemporaryDirectory() as temporary:
        campaign(asked.python, Path(temporary).resolve())
