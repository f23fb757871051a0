"""Carrying out a command in a live run, with the files as they are now."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from dagman.common.problems import DagmanError, InvalidInput
from dagman.common.site import read_site
from dagman.common.units import plural
from dagman.engine.facts import Fact, NodesReleased, NodesReset
from dagman.engine.state.dag import Cluster, DagState
from dagman.engine.state.nodes import DONE, FAILED
from dagman.job import NOTHING, Job
from dagman.language.submit.advice import about_added
from dagman.language.submit.catalogue import treatment
from dagman.language.submit.parts.draft import SubmitCommands
from dagman.loading.python_sources import edited_source
from dagman.run.executor import Executor, in_one_line
from dagman.run.steering.commands import interpret
from dagman.run.steering.inbox import Command, Reply
from dagman.run.steering.reloading import Reload, Reloader, has_not_begun
from dagman.run.steering.single_jobs import VERBS, obey_for_jobs
from dagman.settings import LOCAL

_REREAD_SETTINGS = ("release", "rerun", "edit", "reload")  # the commands that follow the mending of a cause
_MOST_NAMED = 5


class LiveSteering:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._reloader = Reloader(executor)

    def obey(self, command: Command, now: float) -> Reply:
        """Its facts are on the disk when this returns."""
        executor = self._executor
        if command.verb in VERBS:
            return obey_for_jobs(executor, command, now)
        try:
            if command.verb in _REREAD_SETTINGS and not command.dry_run:
                self._reread_settings()
            reload = self._reloader.read(executor.engine.dags) if command.verb == "reload" else None
        except DagmanError as error:
            return Reply(f"nothing was changed: {in_one_line(error)}", error=True)
        if reload:
            changes, reply = self._reload(reload, command, now)
        else:
            changes, reply = interpret(executor.engine, command, now, self._changes_its_jobs)
            if changes and command.verb in ("release", "rerun"):
                changes, reply = self._with_todays_files(command, changes, reply, now)
        if command.verb in ("rerun", "reload") and (path := edited_source(executor.loader.files[0])):
            note = (
                f"{os.path.basename(path)} has been edited, but this run keeps the code that it began with."
            )
            step = 'To use the new code, end it with "dag stop {file}" and run the script again.'
            reply = reply._replace(message=f"{reply.message} {note} {step}")
        if changes and not command.dry_run:
            for fact in changes:
                executor.record(fact)
            executor.retry_on_full_disk(executor.journal.sync)
        return reply

    def _reread_settings(self) -> None:
        """Our advice for a held job is often to change dagman.toml."""
        loader = self._executor.loader
        site = read_site(os.path.dirname(loader.files[0]))
        # Also if nothing has changed: a backend takes it as the sign to try a refused login again.
        self._executor.backends.reconfigure(site)
        loader.site = site

    def _reload(self, reload: Reload, command: Command, now: float) -> tuple[list[Fact], Reply]:
        outdated = list(self._reloader.outdated_clusters(reload))
        names = [*_names(reload, "added"), *_names(reload, "removed"), *_names(reload, "edited")]
        names = list(dict.fromkeys([*names, *(cluster.node_name for cluster in outdated)]))
        if not (reload.edits or outdated):
            message = "Nothing has changed in the DAG's files. A submit file is read when its node starts."
            return [], Reply(" ".join([message, *self._what_stays(reload, (), (), command)]))
        changes, sentences = self._take_up(reload, outdated, (), command, now)
        return changes, Reply(" ".join(sentences), names)

    def _with_todays_files(
        self, command: Command, changes: list[Fact], reply: Reply, now: float
    ) -> tuple[list[Fact], Reply]:
        """Only the DAGs that hold the chosen nodes are read: a job may have rewritten another sub-DAG's file."""
        engine, notes = self._executor.engine, []
        try:
            reload = self._reloader.read(
                {fact.dag for fact in changes if isinstance(fact, NodesReleased | NodesReset)}
            )
        except DagmanError as error:
            reload = Reload(engine, {}, {})
            notes.append(f"The DAG counts as it was, since its file cannot be read now: {in_one_line(error)}")
        if reload.edits:  # the nodes may have other descendants now
            changes, reply = interpret(reload.engine, command, now, self._changes_its_jobs)
            if reply.error:
                return [], reply
        chosen = set(reply.nodes)
        outdated = [
            cluster
            for cluster in self._reloader.outdated_clusters(reload)
            if cluster.node_name in chosen or cluster.dag.id in reload.edits
        ]
        if reload.edits or outdated:
            first, sentences = self._take_up(reload, outdated, chosen, command, now)
            changes, notes = first + changes, notes + sentences
        return changes, reply._replace(message=" ".join([reply.message, *notes]))

    def _take_up(
        self, reload: Reload, outdated: list[Cluster], chosen: Collection[str], command: Command, now: float
    ) -> tuple[list[Fact], list[str]]:
        """The facts that go with a reload, and what to say of it. `chosen` are released, or run again, anyway."""
        renewed, restarted, running = [], [], []
        for cluster in outdated:
            is_chosen = cluster.node_name in chosen
            if is_chosen and command.verb == "rerun":
                continue
            if not has_not_begun(cluster):
                if is_chosen:  # its held jobs get the edit, as they were released for it
                    renewed.append(cluster)
                else:
                    running.append(cluster.node_name)
            elif self._reloader.must_start_over(cluster):
                restarted.append(cluster)
            else:
                renewed.append(cluster)
        edited = {*_names(reload, "edited"), *(cluster.node_name for cluster in outdated)}
        sentences = [*_what_changed(reload, edited), *self._what_stays(reload, running, chosen, command)]
        if command.dry_run:
            return [], sentences
        self._reloader.adopt(reload)
        resets = [NodesReset(now, cluster.dag.id, [cluster.submitted.node]) for cluster in restarted]
        return [*self._reloader.facts_for(reload, renewed, now), *resets], sentences

    def _what_stays(
        self, reload: Reload, running: Collection[str], chosen: Collection[str], command: Command
    ) -> Iterator[str]:
        """The nodes that the edits do not reach, and how to make them."""
        by_state: dict[int, list[str]] = {DONE: [], FAILED: []}
        overridden = []
        for each, edits in reload.edits.items():
            dag = reload.engine.dags[each]
            for node in sorted(dag.graph.index[name] for name in edits.other_work | edits.other_parents):
                name = dag.path + dag.graph.names[node]
                if name not in chosen and dag.nodes.states[node] in by_state:
                    by_state[dag.nodes.states[node]].append(name)
                if node in dag.edits and dag.graph.names[node] in edits.other_work:
                    overridden.append(name)
        for dag in reload.engine.dags.values() if command.verb == "reload" else ():  # submit files count too
            nodes = self._executor.results.changes.done_with_other_parameters(dag)
            by_state[DONE] = list(
                dict.fromkeys([*by_state[DONE], *(dag.path + dag.graph.names[n] for n in nodes)])
            )
        for names, what in ((running, "running"), (by_state[DONE], "done"), (by_state[FAILED], "failed")):
            if names:
                rerun = f"dag rerun {{file}} {_as_words(names)}"
                yield f'{plural(len(names), "changed node")} will stay {what}: "{rerun}" runs {_them(names)} again.'
        if overridden:
            yield f'What "dag edit" has set still beats the files, for {_as_words(overridden)}.'

    def _changes_its_jobs(self, dag: DagState, node: int, commands: Mapping[str, str]) -> bool:
        """Raises `DagmanError` if the node's description would be wrong with these commands."""
        describer = self._executor.describer
        try:
            before = describer.jobs(dag, node, 0)
        except InvalidInput:
            return True  # its file is not written yet, or the edit is meant to mend it
        try:
            after = describer.jobs(dag, node, 0, commands)
            backend = self._executor.backends.queue_for(after[0], dag.specs[node].category).backend
        except InvalidInput as error:
            problem = error.problems[0]
            raise DagmanError(f"nothing was changed: {problem.message}. {problem.hint}") from None
        if isinstance(written := after[0].commands, SubmitCommands):
            for problem in about_added(commands, written.draft.table, None):
                if after[0] == replace(before[0], commands=written):  # no condition or include reads it
                    raise DagmanError(f"nothing was changed: {problem.message}. {problem.hint}")
        # Other backends have submit commands of their own, such as slurm_partition.
        read = [name for name in commands if treatment(name) or (backend != LOCAL and "_" in name)]

        def effect(job: Job) -> object:
            return replace(job, commands=NOTHING), [job.commands.get(name) for name in read]

        return len(before) != len(after) or any(
            effect(a) != effect(b) for a, b in zip(before, after, strict=True)
        )


def _what_changed(reload: Reload, edited: Collection[str]) -> Iterator[str]:
    counts = [
        f"{plural(len(names), 'node')} {word}"
        for word in ("added", "removed")
        if (names := _names(reload, word))
    ]
    if counts:
        yield f"{', '.join(counts)}."
    if edited:
        yield f"The edited files count for {plural(len(edited), 'node')}."
    if any(edits.other_settings for edits in reload.edits.values()):
        yield "The DAG's new settings count from now on."


def _names(reload: Reload, how: str) -> list[str]:
    """The full names of the nodes that were "added", "removed" or "edited"."""
    dags = reload.engine.dags
    return [
        dags[each].path + name for each, edits in reload.edits.items() for name in sorted(getattr(edits, how))
    ]


def _as_words(names: Collection[str]) -> str:
    words = [shlex.quote(name) for name in list(names)[:_MOST_NAMED]]
    dashes = ["--"] if any(word.startswith("-") for word in words) else []
    return " ".join([*dashes, *words, *(["..."] if len(names) > _MOST_NAMED else [])])


def _them(names: Collection[str]) -> str:
    return "it" if len(names) == 1 else "them"
