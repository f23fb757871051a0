"""A node's jobs as its submit file gives them today, and the shell line that repeats one."""

import re
import shlex
from collections.abc import Mapping, Sequence

from dagman.common.problems import InvalidInput, without_passwords
from dagman.graph.spec import Kind
from dagman.job import Job
from dagman.journal.attempts import AttemptHistory
from dagman.loading.jobs import Describer
from dagman.views.rereading import Rereader

_SHORTEST_SECRET = 8
_MOST_VARIABLES = 8


def jobs_of(loader: Rereader, attempt: AttemptHistory) -> Sequence[Job]:
    """Empty if they cannot be known any more."""
    place = loader.locate(attempt.node)
    if place is None or attempt.submitted is None or place[0].specs[place[1]].kind is Kind.SUBDAG:
        return ()
    dag, node = place
    dag.retries_used[node] = attempt.number - 1
    describer = Describer(loader, attempt.run.run_id, lambda _: None, run_programs=False)
    try:
        return describer.jobs(dag, node, attempt.submitted.cluster)
    except InvalidInput:
        return ()


def command_for(loader: Rereader, attempt: AttemptHistory) -> str | None:
    """For its first job that failed, or else its first. Variables are named, but never their values."""
    jobs = jobs_of(loader, attempt)
    failed = (step.process for step in attempt.steps if step.outcome in ("failed", "stopped"))
    if (process := next(failed, 0)) >= len(jobs):
        return None
    job = jobs[process]
    command = [job.executable, *job.arguments]
    if job.data:
        pairs = (f"--var={name}={value}" for name, value in job.data.variables.items())
        command = ["stork", "submit", "--wait", job.data.path, *pairs]
    ours = {name: value for each in loader.environments.values() for name, value in each.items()}
    words = [_quoted(without_passwords(word), ours) for word in command]
    if job.input:
        words += ["<", shlex.quote(job.input)]
    own = sorted(name for name, value in job.environment.items() if ours.get(name) != value)
    needs = [f"with {', '.join(own[:_MOST_VARIABLES])} set as in its submit file"] * bool(own)
    needs += [f"inside {without_passwords(job.container.image)}"] if job.container else []
    return f"cd {shlex.quote(job.folder)} && {' '.join(words)}" + (f"  # {', '.join(needs)}" if needs else "")


def _quoted(word: str, environment: Mapping[str, str]) -> str:
    """What came from $ENV() is written as "$NAME", which the shell turns back into the same."""
    names = {
        value: name
        for name, value in environment.items()
        if len(value) >= _SHORTEST_SECRET
        and value in word
        and not value.startswith("/")
        and name.isidentifier()
    }
    if not names:
        return shlex.quote(word)
    pieces = re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", word)
    return "".join(
        f'"${names[piece]}"' if piece in names else shlex.quote(piece) for piece in pieces if piece
    )
