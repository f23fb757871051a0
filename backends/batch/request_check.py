"""For `dag check`: asking the batch system whether it would take a request, once for all the jobs that make it."""

from collections.abc import Callable, Sequence

from dagman._backends.base.commands import Answer, RunningCommand
from dagman._backends.batch.dialect import BatchRequest, CommandFailure, Dialect
from dagman.common.problems import Problem
from dagman.common.transfer_errors import TransferError

MOST_REQUESTS = 200  # a controller serves all the users of a cluster
_ANSWER_SECONDS = 20


class RequestCheck:
    def __init__(self, dialect: Dialect, start: Callable[[Sequence[str]], RunningCommand]) -> None:
        """`start` raises TransferError if the host of the commands is out of reach."""
        self._dialect, self._start = dialect, start
        self._asked: set[BatchRequest] = set()
        self._has_given_up = False
        self._limits: list[Answer] | None = None

    def problems(self, request: BatchRequest) -> list[Problem]:
        """Only the first job that makes a request hears of its faults."""
        if request in self._asked or self._has_given_up:
            return []
        self._asked.add(request)
        dialect, system = self._dialect, self._dialect.node.system
        if not (words := dialect.trial_command(request)):
            return []
        if len(self._asked) > MOST_REQUESTS:
            return self._give_up(
                f"{system} was asked about only the first {MOST_REQUESTS} different requests"
            )
        try:
            answer = self._run(words)
            failure = dialect.failure_of(answer, 1, False) if answer.code else None
            if failure in (None, CommandFailure.FINAL):
                if self._limits is None:
                    self._limits = [self._run(command) for command in dialect.limits_commands()]
                problem = dialect.problem_of_trial(request, answer, self._limits)
                return [problem] if problem else []
        except (TransferError, OSError) as error:
            return self._give_up(f"cannot ask {system} whether it would take the jobs: {error}")
        if failure in (CommandFailure.FULL, CommandFailure.QUEUE_LIMIT):  # a run would wait
            return []
        return self._give_up(f"cannot ask {system} whether it would take the jobs: {answer.complaint}")

    def _run(self, words: Sequence[str]) -> Answer:
        return self._start(words).wait(_ANSWER_SECONDS)

    def _give_up(self, message: str) -> list[Problem]:
        self._has_given_up = True
        return [Problem(message, hint="It may yet refuse a job during the run.", warning=True)]
