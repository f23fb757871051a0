"""A folder whose DAG is submitted inside the test's own process, which is several times quicker than `dag`."""

from dagman.common.problems import Declined
from dagman.engine.facts import Submitted
from dagman.run.manager import StopRequests
from dagman.run.submit import run_dag
from dagman.run.watcher import Watcher
from dagman.settings import Options
from dagman.views.forecasting.forecast import forecast


class Listener(Watcher):
    def __init__(self, answer):
        self.lines, self.answer, self.can_ask, self.was_asked = [], answer, answer is not None, False

    def said(self, message):
        self.lines.append(str(message))

    def ask(self, lines, question, choices):
        assert self.answer in choices
        self.lines += [*lines, question]
        self.was_asked = True
        return self.answer


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.said, self.code, self.was_asked = "", None, False

    def write(self, name, text=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)

    def read(self, name):
        return (self.folder / name).read_text()

    def edit(self, name, old, new):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def remove(self, name):
        (self.folder / name).unlink()

    def options(self, **fields):
        return Options(("d.dag",), backend_settings={"local": {"cpus": 4}}, **fields)

    def submit(self, answer=None, **fields):
        """The nodes whose jobs were submitted, in the order of the alphabet."""
        listener, ran = Listener(answer), []

        def noted(fact, subject):
            if type(fact) is Submitted and fact.jobs:
                ran.append(subject.dag.path + fact.node)

        listener.noted = noted
        try:
            self.code = run_dag(self.options(**fields), str(self.folder), listener, StopRequests())[
                "exit_code"
            ]
        except Declined as refusal:
            self.code = "declined"
            listener.said(refusal)
        self.said, self.was_asked = "\n".join(listener.lines), listener.was_asked
        return " ".join(sorted(ran))

    def reasons(self, **fields):
        return forecast(self.options(**fields), str(self.folder))[0]["reasons"]


def job(name, line, *commands):
    return "\n".join([f"JOB {name} {{", f"shell = {line}", *commands, "}\n"])
