"""The backends of a run: found by entry point, made when first needed, and handed their work in batches."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from dagman.backend import Backend, Context, Launch
from dagman.engine.cluster import Venue
from dagman.job import Job
from dagman.language.site import FILE_NAME, Site
from dagman.language.tables import table_in
from dagman.problems import InvalidInput, Place, Problem, nearest
from dagman.run.folder import RunFolder
from dagman.settings import Options

LOCAL = "local"
STORK = "stork"
_ENTRY_POINTS = "dagman.backends"
_UNSLOTTED_QUEUE_LENGTH = 1000


class Outbox:
    """What one backend is to be told once the journal has it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.launches: list[Launch] = []
        self.withdrawals: list[str] = []
        self.cancels: list[str] = []
        self.holds: dict[str, bool] = {}  # by tag; False for a release

    def send(self) -> None:
        if self.launches:
            launches, self.launches = self.launches, []
            self.backend.submit(launches)
        if self.holds:
            holds, self.holds = self.holds, {}
            self.backend.hold([tag for tag, held in holds.items() if held])
            self.backend.release([tag for tag, held in holds.items() if not held])
        if self.withdrawals:
            withdrawals, self.withdrawals = self.withdrawals, []
            self.backend.withdraw(withdrawals)
        if self.cancels:
            cancels, self.cancels = self.cancels, []
            self.backend.cancel(cancels)


class Backends:
    def __init__(self, options: Options, site: Site, folder: RunFolder, run_id: str) -> None:
        self._options, self._site, self._folder, self._run_id = options, site, folder, run_id
        self._made: dict[str, Backend] = {}
        self._venues: dict[str, Venue] = {}
        # Jobs of the local and scheduler universes take no slot, so they do not queue behind those that do.
        self._unslotted = Venue(LOCAL, _UNSLOTTED_QUEUE_LENGTH)
        self.outboxes: dict[str, Outbox] = {}  # of the backends in use
        self.on_first_use: Callable[[Backend], None] = lambda _: None
        self.default = options.backend or _name_in(site, "") or LOCAL
        self._by_category = {
            category: _name_in(table_in(table_in(site, "categories"), category), f"categories.{category}.")
            for category in table_in(site, "categories")
        }

    def check_settings(self) -> None:
        for name in filter(None, {self.default, LOCAL, *self._by_category.values()}):
            self.get(name)

    def get(self, name: str) -> Backend:
        if name not in self._made:
            settings = {**table_in(self._site, name), **self._options.backend_settings.get(name, {})}
            kind = _find(str(settings.pop("type", name)))
            folder = self._folder.of_backend(name)
            ignoring, beside = self._options.ignore_requirements, os.path.dirname(self._folder.dag_file)
            self._made[name] = kind(Context(self._run_id, folder, settings, self._site, ignoring, beside))
        return self._made[name]

    def outbox(self, name: str) -> Outbox:
        if name not in self.outboxes:
            self.outboxes[name] = Outbox(self.get(name))
            self.on_first_use(self.get(name))
        return self.outboxes[name]

    def venue(self, job: Job, category: str | None) -> Venue:
        if job.universe in ("local", "scheduler"):
            return self._unslotted
        name = (
            STORK
            if job.data
            else job.backend or (category and self._by_category.get(category)) or self.default
        )
        if name not in self._venues:
            backend = self.get(name)
            self._venues[name] = Venue(name, backend.queue_length, backend.applies_policy)
        return self._venues[name]

    def close(self) -> None:
        while self.outboxes:
            self.outboxes.popitem()[1].backend.close()


def _find(name: str) -> type[Backend]:
    if name == LOCAL:
        # Every run needs this one, and reading the entry points of all that is installed would slow each start.
        bundled: type[Backend] = import_module("backends.local").LocalBackend
        return bundled
    from importlib.metadata import entry_points

    known = entry_points(group=_ENTRY_POINTS)
    if name not in known.names:
        guess = nearest(name, known.names)
        hint = (
            f'Did you mean "{guess}"?' if guess else f"Use one of {', '.join(sorted(known.names - {STORK}))}."
        )
        raise InvalidInput(Problem(f'there is no backend "{name}"', hint=hint))
    kind: type[Backend] = known[name].load()
    return kind


def _name_in(table: Mapping[str, Any], prefix: str) -> str | None:
    name = table.get("backend")
    if name is not None and not isinstance(name, str):
        raise InvalidInput(
            Problem(f"{prefix}backend must be a name", Place(FILE_NAME), 'Write backend = "slurm".')
        )
    return name
