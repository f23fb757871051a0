"""Play the recorded cases through a login to the Slurm test bed. Further words go to the runner.

[PACK=always] python -m tests.backends.login.cases
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.backends.login.conftest import LoginNode
from tests.backends.slurm.clusters import Cluster
from tests.conformance import runner

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        node, settings = LoginNode(Path(top, "sshd"), Cluster()).start(), Path(top, "dagman.toml")
        pack = os.environ.get("PACK", "auto")
        settings.write_text(f'{node.settings()}[slurm]\nlogin = "node"\npack = "{pack}"\n')
        words = [sys.executable, runner.__file__, "--flags=--backend slurm", "--settings", settings]
        try:
            sys.exit(subprocess.run([*words, *sys.argv[1:]]).returncode)
        finally:
            node.stop()
