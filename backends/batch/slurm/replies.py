"""Running Slurm's commands without waiting for them, and reading what they print."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dagman._backends.worker.system import gpus, processes
from dagman.common.problems import printable

TIMEOUT_SECONDS = 300  # sbatch itself sleeps for two minutes while the controller is full
# What an enclosing job or a login script has set would change our jobs, and what squeue prints.
_DROPPED = re.compile(r"(SLURMD?|SBATCH|SQUEUE|SCANCEL|SCONTROL|SRUN|SALLOC)_")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS")
_CANNOT_RUN = 127  # as a shell has it
# Of what a site's filter prints, with its banner: the last lines, and those before them that sound like a cause.
_LAST_LINES, _MOST_LINES, _LINE_LENGTH = 3, 6, 300
_CAUSE = re.compile(
    r"(?i)\b(error|fatal|fail\w*|denied|refused|rejected|invalid|exceed\w*|no such|not allowed)\b"
)

# Any other state, known or not, is that of a job that lives.
ENDS = frozenset(
    (
        "COMPLETED",
        "FAILED",
        "CANCELLED",
        "TIMEOUT",
        "OUT_OF_MEMORY",
        "DEADLINE",
        "BOOT_FAIL",
        "NODE_FAIL",
        "PREEMPTED",
    )
)
QUEUED = frozenset(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"))

CONFIG_QUERY = ("scontrol", "show", "config")
# The script's path identifies a job: unlike its id it is never reused, and unlike its name never changed.
_FORMAT = "%A|%i|%T|%l|%N|%r|%o"
QUEUE_QUERY = (
    "squeue",
    f"--user={os.getuid()}",
    "--states=all",
    "--all",
    "--array",
    "--noheader",
    "-o",
    _FORMAT,
)
_ROW = re.compile(
    r"(\d+)\|(\d+(?:_(\d+))?)\|([^|]*)\|([^|]*)\|([^|]*)\|([^|]*)\|(?:.*/([\w-]+)\.sh|.*)", re.DOTALL
)


class Answer(NamedTuple):
    code: int  # negative if it was killed
    output: str
    errors: str

    @property
    def telling_lines(self) -> list[str]:
        telling = []
        for stream in (self.output, self.errors):
            plain = re.sub(r"\x1b\[[0-9;]*m", "", stream)
            lines = [line.strip() for line in plain.splitlines() if re.search(r"\w", line)]
            causes = filter(_CAUSE.search, lines[:-_LAST_LINES])
            telling += [*causes, *lines[-_LAST_LINES:]][-_MOST_LINES:]
        return [re.sub(r"^s[a-z]+: (error: )?", "", line)[:_LINE_LENGTH] for line in telling]

    @property
    def complaint(self) -> str:
        return printable("; ".join(line.rstrip(".") for line in self.telling_lines)) or "it gave no answer"


class QueueRow(NamedTuple):
    """A job, or one task of an array, as squeue shows it."""

    number: str  # its SLURM_JOB_ID
    id: str  # as users know it: 12, or 12_3 in an array
    position: int  # in its array
    state: str
    time_limit: str
    nodes: str
    reason: str
    batch: str  # the name of its script, if that could be one of ours


class SlurmCommands(NamedTuple):
    name: str
    array_size: int
    has_control_groups: bool  # so the kernel may kill one process of a job for memory
    preempts: bool

    @property
    def owner(self) -> str:
        """Whose jobs squeue shows us."""
        return f"user {os.getuid()} on the cluster {self.name}"


def rows_in(output: str) -> list[QueueRow]:
    """The path of a script may hold line breaks."""
    found = (_ROW.fullmatch(text) for text in re.split(r"\n(?=\d+\|)", output.rstrip("\n")))
    return [
        QueueRow(row[1], row[2], int(row[3] or 0), row[4], row[5], row[6], row[7], row[8] or "")
        for row in found
        if row
    ]


def cluster_in(output: str) -> SlurmCommands | None:
    name = re.search(r"^ClusterName *= (\S+)", output, re.MULTILINE)
    limits = re.findall(r"(?:^MaxArraySize *= |max_array_tasks=)(\d+)", output, re.MULTILINE)
    if not (name and limits):
        return None
    # What the cluster does not tell, it may do.
    lacks_control_groups = re.search(r"^TaskPlugin *=(?!.*cgroup)", output, re.MULTILINE)
    never_preempts = re.search(r"^PreemptType *= (preempt/none|\(null\))", output, re.MULTILINE)
    return SlurmCommands(name[1], max(1, min(map(int, limits))), not lacks_control_groups, not never_preempts)


def job_id_in(output: str) -> str | None:
    """From `sbatch --parsable`, which prints `id` or `id;cluster`, at some sites among other lines."""
    found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S*| on cluster \S+)?\s*$", output, re.MULTILINE)
    return found[-1] if found else None


def is_inherited(name: str) -> bool:
    """Whether a variable of the manager belongs to an enclosing job, or steers Slurm's commands."""
    if name == "TMPDIR":
        return "SLURM_JOB_ID" in os.environ
    return name in gpus.VARIABLES or (bool(_DROPPED.match(name)) and name not in _KEPT)


class CommandThread:
    """Runs one command at a time in a thread. Its answer is acted on by whoever calls `collect`."""

    def __init__(self, cluster: str | None, wake: Callable[[], None]) -> None:
        self.cluster = cluster
        self._wake = wake
        self._thread: threading.Thread | None = None
        self._process: subprocess.Popen[str] | None = None
        self._answer: Answer | None = None
        self._then: Callable[[Answer], None] | None = None

    @property
    def busy(self) -> bool:
        return self._then is not None

    def run(
        self, words: Sequence[str], then: Callable[[Answer], None], timeout: float = TIMEOUT_SECONDS
    ) -> None:
        self._then = then
        try:
            self._process = subprocess.Popen(
                [words[0], *([f"--clusters={self.cluster}"] if self.cluster else []), *words[1:]],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={name: value for name, value in os.environ.items() if not is_inherited(name)},
                errors="replace",
                start_new_session=True,  # Ctrl-C is for the manager
            )
        except OSError as error:
            self._answer = Answer(_CANNOT_RUN, "", f"cannot run {words[0]}: {error.strerror}")
            self._wake()
            return
        self._thread = threading.Thread(target=self._listen, args=[self._process, timeout], daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # the user's limit of processes is reached
            self._thread = None
            self._listen(self._process, timeout)

    def collect(self) -> None:
        if self._answer and self._then:
            answer, then = self._answer, self._then
            self._answer = self._then = None
            then(answer)

    def interrupt(self) -> None:
        if self._process:
            _kill(self._process)

    def finish(self, patience: float) -> None:
        """Give the command this many seconds more, then kill it."""
        if self._thread and self._process:
            self._thread.join(patience)
            _kill(self._process)
            self._thread.join()

    def _listen(self, process: "subprocess.Popen[str]", timeout: float) -> None:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            output, errors = process.communicate()
        self._answer = Answer(process.returncode, output, errors)
        self._wake()


class RateLimit:
    """Lets a few calls through at once, and in the long run one in each period."""

    def __init__(self, period: float, burst: int) -> None:
        self._period, self._credit = period, period * (burst - 1)
        self._paid_until = float("-inf")

    def allows(self, now: float) -> bool:
        return self._paid_until - self._credit <= now

    def spend(self, now: float) -> None:
        self._paid_until = max(self._paid_until, now) + self._period


def _kill(process: "subprocess.Popen[str]") -> None:
    """With its group: at many sites the command is a script around the real one."""
    if process.returncode is None:
        processes.send(-process.pid, signal.SIGKILL)
