"""The SSH backend: a set of pools, one on each host of the settings."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property

from dagman._backends.base.job_urls import url_problems
from dagman._backends.pools.link import out_of_resources
from dagman._backends.pools.machine import Machine, in_one_reason
from dagman._backends.pools.pool_set import PoolSet
from dagman._backends.ssh.link import SshEndpoint
from dagman._backends.ssh.session import SshSession
from dagman._backends.ssh.settings import read_targets
from dagman.backend import Context, Launch
from dagman.common.problems import Problem
from dagman.common.transfer_errors import PermanentError, TransferError
from dagman.job import Job

_SURVEY_SECONDS = 20.0


class SshBackend(PoolSet):
    def __init__(self, context: Context) -> None:
        self._targets = read_targets(context)
        super().__init__(context, [SshEndpoint(target, context) for target in self._targets], "dagman-ssh")

    @classmethod
    def check_settings(cls, context: Context) -> None:
        read_targets(context, may_be_none=True)

    def reconfigure(self, context: Context) -> None:
        self.set_endpoints([SshEndpoint(target, context) for target in read_targets(context)])
        self.context = context

    def check(self, job: Job) -> list[Problem]:
        machines = [found for found in self._survey.values() if isinstance(found, Machine)]
        faults = {name: found for name, found in self._survey.items() if isinstance(found, TransferError)}
        may_come = not all(isinstance(fault, PermanentError) for fault in faults.values())
        can_be_woken = {target.name for target in self._targets if target.power.wake}
        problems = [
            Problem(f"cannot use {name}: {fault}", warning=bool(machines) or may_come)
            for name, fault in faults.items()
            if name not in can_be_woken or isinstance(fault, PermanentError)
        ]
        offers = [machine.offer(Launch("", job, "")) for machine in machines]
        reasons = [offer for offer in offers if isinstance(offer, str)]
        if machines and len(reasons) == len(machines):
            problems.append(Problem(in_one_reason(reasons), warning=may_come))
        return [*problems, *url_problems(job)]

    @cached_property
    def _survey(self) -> dict[str, Machine | TransferError]:
        """Ask every host what it has. With no run to look for, its folders are taken to be shared."""

        def ask(session: SshSession) -> Machine | TransferError:
            try:
                return session.machine({**session.open("survey"), "shared": True})
            except TransferError as error:
                return error

        sessions = [SshSession(target, self.context) for target in self._targets]
        with ThreadPoolExecutor(len(sessions)) as threads:
            try:
                answers = [threads.submit(ask, session) for session in sessions]
                late = wait(answers, _SURVEY_SECONDS).not_done
            except RuntimeError as error:  # no thread is to be had
                return {target.name: out_of_resources(error) for target in self._targets}
            finally:
                for session in sessions:
                    session.close()
        return {
            target.name: TransferError("it did not answer in time") if answer in late else answer.result()
            for target, answer in zip(self._targets, answers, strict=True)
        }
