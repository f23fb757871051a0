import pytest

from dagman.loading.check import check_dag
from dagman.loading.dags import Loader
from dagman.loading.jobs import Describer
from dagman.settings import Options


class Workflow:
    """A DAG file and its settings, read in this process."""

    def __init__(self, folder):
        self.folder = folder
        self.warnings = []

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        path.chmod(mode)

    def nodes(self, *lines, **descriptions):
        inline = [f"JOB {name} {{\nexecutable = /bin/true\n{text}\n}}" for name, text in descriptions.items()]
        self.write("d.dag", "\n".join([*inline, *lines, ""]))

    def jobs(self, text, settings, *lines, edits=None):
        self.nodes(*lines, A=text)
        self.write("dagman.toml", settings)
        loader = Loader(Options(("d.dag",)), str(self.folder))
        dag = loader.unopened(loader.root())
        return Describer(loader, "run", self.warnings.append).jobs(dag, 0, 1, edits or {})

    def job(self, *arguments, **options):
        (job,) = self.jobs(*arguments, **options)
        return job

    def check(self, **options):
        return check_dag(Options(("d.dag",), **options), str(self.folder))

    def problems(self, **options):
        return [str(problem) for problem in self.check(**options).problems]


@pytest.fixture
def workflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workflow(tmp_path)
