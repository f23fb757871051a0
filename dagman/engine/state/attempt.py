"""One attempt of a node: its PRE script, its jobs and its POST script."""

from typing import TYPE_CHECKING, NamedTuple

from dagman.engine.facts import ScriptKind
from dagman.engine.state.cluster import Cluster, JobState
from dagman.graph.spec import NodeSpec, Script

if TYPE_CHECKING:
    from dagman.engine.state.dag import DagState


class ScriptRun(NamedTuple):
    dag: "DagState"
    node: int
    kind: ScriptKind
    began: float


class Parts(NamedTuple):
    """How each part of an attempt ended. A PRE script that did not run has -1, as in DAGMan's macros."""

    pre: int
    job: int
    post: int | None
    job_id: str


class Attempt:
    """The last part that ran gives it its `code`."""

    code = 0
    reason = ""
    stderr = ""
    error_file = ""
    pre_code = -1
    job_code = 0
    post_code: int | None = None
    cluster: Cluster | None = None
    inner_id = 0  # of the sub-DAG that it runs
    script_tag: str | None = None
    script_losses = 0
    number = 0  # set only where the count of retries does not tell it
    given_up = False
    called_off = False  # only an outright success still counts
    discarded = False  # not even that

    @property
    def parts(self) -> Parts:
        job = self.cluster and self.cluster.first_failure
        job_id = f"{job.cluster.submitted.cluster}.{job.process}" if job else f"{self.inner_id}.0"
        return Parts(self.pre_code, self.job_code, self.post_code, job_id)

    def end_part(self, code: int, reason: str = "", stderr: str = "", error_file: str = "") -> None:
        if code and self.code:
            # A POST script that fails after its job did must not hide why the job failed.
            self.reason = f"{self.reason}; then {reason}"
            self.stderr = self.stderr or stderr
        else:
            self.reason, self.stderr, self.error_file = reason, stderr, error_file
        self.code = code


def spec_script(spec: NodeSpec, kind: ScriptKind) -> Script | None:
    return spec.pre if kind == "pre" else spec.post if kind == "post" else spec.hold


def exit_words(code: int) -> str:
    if code >= 0:
        return f"exit {code}"
    import signal

    names = {known.value: known.name for known in signal.Signals}
    return f"killed by {names.get(-code, f'signal {-code}')}"


def failure_of(job: JobState) -> tuple[str, str]:
    """Why a job failed, and the tail of its stderr."""
    if job.removal and job.code != (job.ended and job.ended.code):
        reason, stderr = job.removal.reason, job.hold_stderr
    elif job.ended:
        reason, stderr = job.ended.reason or exit_words(job.code), job.ended.stderr
    else:
        reason, stderr = exit_words(job.code), ""
    if job.hold and job.removal and job.hold.reason not in reason and job.hold.time >= job.started:
        reason = f"held: {job.hold.reason}; then removed: {reason}"
    if len(job.cluster.jobs) > 1:
        reason = f"job {job.process} of {len(job.cluster.jobs)}: {reason}"
    return reason, stderr
