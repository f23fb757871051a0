import subprocess

import pytest


@pytest.fixture
def dag_submit(tmp_path):
    """Run `dag submit` in the test's folder, and check its exit code."""

    def run(*arguments, exits):
        command = ["dag", "submit", "--cpus", "8", *map(str, arguments)]
        ended = subprocess.run(
            command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        said = ended.stdout + ended.stderr
        assert ended.returncode == exits, said
        return said

    return run
