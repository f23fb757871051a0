"""A node in a folder, whose description a test can vary."""

from pathlib import Path

import pytest

from dagman.common.problems import InvalidInput
from dagman.graph.spec import Inline
from dagman.language.submit import NodeContext, SubmitFiles

ENVIRONMENT = {"HOME": "/home/ana", "PATH": "/usr/bin:/bin", "V_ONE": "1", "V_TWO": "2"}


class Node:
    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.warnings = []
        self.files = SubmitFiles(warn=self.warnings.append, **options)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if text[:2] == "#!":
            path.chmod(0o755)

    def describe(self, source, *, before=None, after=None, name="A", cluster=7, seed="seed"):
        builtin = {"job": name, "retry": "0"}.get
        context = NodeContext(
            str(self.folder), cluster, before or {}, after or {}, builtin, ENVIRONMENT, seed
        )
        return self.files.describe(source, context)

    def jobs(self, text, **context):
        """The jobs of a description whose second line is the first of `text`."""
        return self.describe(Inline(f"executable = /bin/true\n{text}", "j.sub", 1), **context)

    def job(self, text, **context):
        (job,) = self.jobs(text, **context)
        return job

    def expanded(self, text, definitions="", **context):
        return self.job(f"{definitions}\nprobe = {text}\nshell = :$(probe):", **context).arguments[1][1:-1]

    def refusal(self, text, **context):
        with pytest.raises(InvalidInput) as caught:
            self.jobs(text, **context)
        (problem,) = caught.value.problems
        assert problem.hint
        return problem
