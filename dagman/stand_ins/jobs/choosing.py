"""Which jobs a command line means: ids and owners add up, and constraints narrow them down."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dagman.common.problems import InvalidInput, Problem
from dagman.common.users import own_name
from dagman.language.classad import Expr, is_true
from dagman.stand_ins.jobs.ads import dag_around, value_reader
from dagman.stand_ins.jobs.records import JobRecord

_JOB_ID = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,18})?)?")


def job_id(word: str) -> tuple[int, int | None] | None:
    found = _JOB_ID.fullmatch(word)
    return (int(found[1]), int(found[2]) if found[2] else None) if found else None


@dataclass
class Choice:
    ids: set[tuple[int, int | None]] = field(default_factory=set)
    owners: set[str] = field(default_factory=set)
    constraints: list[Expr] = field(default_factory=list)

    def add_word(self, word: str) -> None:
        if named := job_id(word):
            self.ids.add(named)
        elif not word or word[0].isdigit() or any(mark in word for mark in ' =<>"'):
            hint = "Give CLUSTER, CLUSTER.PROCESS, a user's name, or -constraint EXPRESSION."
            raise InvalidInput(Problem(f'"{word}" names no job', hint=hint))
        else:
            self.owners.add(word.partition("@")[0])

    @property
    def clusters(self) -> set[int]:
        """Those that it is limited to, if it is."""
        return set() if self.owners else {cluster for cluster, _ in self.ids}

    def of(self, jobs: Iterable[JobRecord], *, with_nodes: bool = False) -> list[JobRecord]:
        """`with_nodes`: the id of a DAG also means the jobs of its nodes."""
        if (self.ids or self.owners) and own_name() not in self.owners:
            jobs = [job for job in jobs if self._names(job) or (with_nodes and self._names_its_dag(job))]
        for read in map(value_reader, self.constraints):
            jobs = [job for job in jobs if is_true(read(job))]
        return list(jobs)

    def _names(self, job: JobRecord) -> bool:
        return (job.cluster, None) in self.ids or (job.cluster, job.process) in self.ids

    def _names_its_dag(self, job: JobRecord) -> bool:
        dag = dag_around(job)
        while dag and not self._names(dag.job):
            dag = dag.parent
        return dag is not None
