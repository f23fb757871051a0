"""What can be set for a run, and for each DAG in it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

_EMPTY: Mapping[str, Any] = MappingProxyType({})

LOCAL = "local"  # the backend that runs scripts, and jobs by default
STORK = "stork"  # that of DATA nodes
IN_A_NOTEBOOK = "-"  # as `Options.script`, if no file builds the DAG

Order = Literal["breadth-first", "depth-first", "critical-path"]
Changed = Literal["redo", "keep"]  # what becomes of finished nodes that have changed


class Settings(NamedTuple):
    """The behaviour of one DAG; a sub-DAG has its own. A limit of 0 means none."""

    max_jobs: int = 0
    max_idle: int = 1000
    max_pre: int = 20
    max_post: int = 20
    max_hold_scripts: int = 20
    max_disk: int = 0  # bytes. Only that of the outermost DAG counts, for the whole run.
    starts_per_second: float = 0
    order: Order = "breadth-first"
    priority: int = 0  # added to every node's
    always_run_post: bool = False
    retry_first: bool = False  # a node to be retried goes ahead of those that wait
    retry_delay: float = 0  # seconds before a node's first retry; doubled for each further one
    max_job_holds: int = 100
    remove_jobs_on_failure: bool = True  # when one job of a node fails, remove its others
    append_vars: bool = False
    auto_rescue: bool = True
    max_rescue_number: int = 100
    reset_retries_upon_rescue: bool = True
    strictness: int = 1  # DAGMAN_USE_STRICT
    failure_tolerance: int = 0  # how many of a node's jobs may fail, where it has no TOLERANCE line
    prohibit_multi_jobs: bool = False
    suppress_job_logs: bool = False
    record_retry: bool = False  # whether job ads have DAGManNodeRetry
    changed: Changed | None = None
    config: str | None = None  # the file that these were read from
    inherited: Mapping[str, str] = _EMPTY  # the submit commands that SET_JOB_ATTR gives every job


class Options(NamedTuple):
    """What the user asked of one `dag submit`, by flags or from Python."""

    files: tuple[str, ...]
    overrides: Mapping[str, Any] = _EMPTY  # fields of Settings; they beat every file
    config: str | None = None
    force: bool = False
    rescue_from: int | None = None
    rescue_file: str | None = None
    load_save: str | None = None
    salvage: bool = False  # -DoRecovery: go on from a journal that is damaged in the middle
    use_dag_dir: bool = False
    import_env: bool = False
    include_env: tuple[str, ...] = ()
    insert_env: Mapping[str, str] = _EMPTY
    job_commands: Mapping[str, str] = _EMPTY  # submit commands for every job: batch_name, accounting_group
    backend: str | None = None
    backend_settings: Mapping[str, Mapping[str, Any]] = _EMPTY  # by backend, laid over dagman.toml: --cpus
    transfer: Literal["always", "if-needed"] | None = None
    ignore_requirements: bool = False
    notify: str | None = None  # a shell line to call when the run ends or needs attention
    only: tuple[str, ...] = ()  # nodes or output files: run these and what they need, and leave the rest
    forget_flags: bool = False  # going on from a rescue file keeps no flag of the run before
    turned_off: tuple[str, ...] = ()  # fields that Python gave as False or empty, which are not kept either
    changed: Changed | None = None  # it beats the setting
    # As Python runs: rescue files are not read, what has changed is redone, and having nothing to do is success.
    by_records: bool = False
    outdated: Mapping[str, str] = _EMPTY  # nodes to run whatever their records say, with why
    script: str | None = None  # the Python file that builds the DAG, from the working folder, for advice
    adopt: bool = False  # a node that has never run counts as done if its declared outputs are all there
    # Set by condor_submit_dag, to the folder for NAME.dagman.out, or ".". It brings DAGMan's files and rules.
    dagman_out: str = ""
