"""The backends of a run: found by entry point, made when first needed, and chosen for each job."""

import os
from importlib import import_module

from dagman.backend import Backend, Context
from dagman.common.problems import InvalidInput, Place, Problem, did_you_mean
from dagman.common.setting_places import only, overlay, place_of
from dagman.common.site import BACKEND_ENTRY_POINTS, RUN_TABLES, TRANSFER_TABLES, Site
from dagman.common.system_errors import installation_has_changed
from dagman.common.tables import table_in
from dagman.engine.state.dag import BackendQueue
from dagman.folder.layout import RunFolder
from dagman.job import Job
from dagman.settings import LOCAL, STORK, Options

_UNSLOTTED_QUEUE_LENGTH = 1000


class Backends:
    def __init__(self, options: Options, site: Site, folder: RunFolder, run_id: str) -> None:
        self._options, self._site, self._folder, self._run_id = options, site, folder, run_id
        self._made: dict[str, Backend] = {}
        self._queues: dict[str, BackendQueue] = {}
        # Jobs of the local and scheduler universes take no slot, so they do not queue behind those that do.
        self._unslotted = BackendQueue(LOCAL, _UNSLOTTED_QUEUE_LENGTH)
        self.default: str = options.backend or site.get("backend") or LOCAL
        self._by_category = _backends_of_categories(site)

    def check_settings(self) -> None:
        """Those of the backends that this run may use, and every other backend's table in dagman.toml."""
        for name in filter(None, {self.default, LOCAL, *self._by_category.values()}):
            self.get(name)
        for name in self._named_in_site() - self._made.keys():
            self._kind(name).check_settings(self._context(name, self._site))
        for name, place in self._named_in_rules().items():
            try:
                self._kind(name)
            except InvalidInput as error:
                raise InvalidInput(*(problem._replace(place=place) for problem in error.problems)) from None

    def reconfigure(self, site: Site) -> None:
        """Take up a dagman.toml that was read again. The run's own backend stays."""
        Backends(
            self._options._replace(backend=self.default), site, self._folder, self._run_id
        ).check_settings()
        for name, backend in self._made.items():
            backend.reconfigure(self._context(name, site))
        self._site, self._by_category = site, _backends_of_categories(site)

    def get(self, name: str) -> Backend:
        if name not in self._made:
            self._made[name] = self._kind(name)(self._context(name, self._site))
        return self._made[name]

    def on_this_host(self) -> dict[str, Backend]:
        """The backends, by name, whose jobs a power cut here would end, and which have left records."""
        names = {LOCAL, self.default, *self._named_in_site(), *filter(None, self._by_category.values())}
        used = (name for name in names if os.path.isdir(self._folder.of_backend(name)))
        return {name: self.get(name) for name in used if not self._kind(name).outlives_host}

    def _named_in_site(self) -> set[str]:
        names = {name for name, value in self._site.items() if isinstance(value, dict)} - RUN_TABLES
        return {STORK if name in TRANSFER_TABLES else name for name in names}

    def _named_in_rules(self) -> dict[str, Place]:
        if "rules" not in self._site:
            return {}
        from dagman.loading.rules import read_rules  # with the ClassAd language, which most runs never load

        return {name: rule.place for rule in read_rules(self._site) for name in rule.backends}

    def _kind(self, name: str) -> type[Backend]:
        try:
            return _find(str(table_in(self._site, name).get("type", name)))
        except InvalidInput as error:
            place = self._where_named(name)
            raise InvalidInput(
                *(each._replace(place=each.place or place) for each in error.problems)
            ) from None

    def _where_named(self, name: str) -> Place | None:
        """None for a name that only a flag or a submit file gives."""
        if isinstance(table := self._site.get(name), dict):
            return place_of(table, "type")
        tables = self._site, *self._site.get("categories", {}).values()
        return next((place_of(table, "backend") for table in tables if table.get("backend") == name), None)

    def _context(self, name: str, site: Site) -> Context:
        flags = self._options.backend_settings.get(name, {})
        settings = overlay(only(table_in(site, name), lambda key: key not in flags), flags)
        if name == "local" and flags.get("cpus"):  # --cpus is a budget of the run's own
            settings["share"] = False
        settings.pop("type", None)
        ignoring, beside = self._options.ignore_requirements, os.path.dirname(self._folder.dag_file)
        return Context(self._run_id, self._folder.of_backend(name), settings, site, ignoring, beside)

    def queue_for(self, job: Job, category: str | None) -> BackendQueue:
        """Raises `InvalidInput` if there is no such backend, or if it would leave out a command that matters."""
        queue = self._unslotted if job.universe in ("local", "scheduler") else self._queue(job, category)
        if job.needs_htcondor and not queue.applies_policy:
            name = job.needs_htcondor[0]
            message = f"only HTCondor runs {', '.join(job.needs_htcondor)}, and the result would differ without that"
            hint = f'Use --backend htcondor, or do without it by a rule in dagman.toml: set = {{ "{name}" = "" }}.'
            raise InvalidInput(Problem(message, hint=hint))
        return queue

    def _queue(self, job: Job, category: str | None) -> BackendQueue:
        name = (
            STORK
            if job.data
            else job.backend or (category and self._by_category.get(category)) or self.default
        )
        if name not in self._queues:
            backend = self.get(name)
            self._queues[name] = BackendQueue(
                name, backend.queue_length, backend.applies_policy, backend.queue_length_key
            )
        return self._queues[name]


def _find(name: str) -> type[Backend]:
    if name == LOCAL:
        # Every run needs this one, and reading the entry points of all that is installed would slow each start.
        bundled: type[Backend] = import_module("dagman._backends.local").LocalBackend
        return bundled
    from importlib.metadata import entry_points

    known = entry_points(group=BACKEND_ENTRY_POINTS)
    if name not in known.names:
        if installation_has_changed():  # no fault of the node that asks for it
            raise ImportError(f'there is no backend "{name}" any more')
        hint = did_you_mean(name, known.names, f"Use one of {', '.join(sorted(known.names - {STORK}))}.")
        raise InvalidInput(Problem(f'there is no backend "{name}"', hint=hint))
    kind: type[Backend] = known[name].load()
    return kind


def _backends_of_categories(site: Site) -> dict[str, str | None]:
    return {category: table.get("backend") for category, table in site.get("categories", {}).items()}
