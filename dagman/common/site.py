"""`dagman.toml`: the settings that belong to a site rather than to a workflow; and the user's own folders."""

import os
import re
from collections.abc import Iterator
from typing import Any

from dagman.common.problems import InvalidInput, Place, Problem, did_you_mean
from dagman.common.setting_places import overlay, place_of, placed

FILE_NAME = "dagman.toml"
BACKEND_ENTRY_POINTS = "dagman.backends"
RUN_TABLES = frozenset(("dag", "categories"))
TRANSFER_TABLES = frozenset(("http", "s3", "fsspec"))
# The backends of ours that run jobs. They are known without reading the entry points, which would slow each start.
BUNDLED_BATCH_SYSTEMS = ("slurm", "gridengine")
BUNDLED_BACKENDS = ("local", *BUNDLED_BATCH_SYSTEMS, "ssh", "htcondor")
TOP_SETTINGS = {"backend": 'backend = "slurm"', "notify": 'notify = "COMMAND"'}

Site = dict[str, Any]


def read_site(folder: str) -> Site:
    """The settings in force for `folder`: its own file laid over the user's, or the one that
    `DAGMAN_SETTINGS` names. The names at the top are checked here, and each table by the part that reads it."""
    if named := os.environ.get("DAGMAN_SETTINGS"):
        paths = [named]
    else:
        config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        usual = os.path.join(config_home, "dagman", FILE_NAME), os.path.join(folder, FILE_NAME)
        paths = [path for path in usual if os.path.lexists(path)]
    site: Site = {}
    for path in paths:
        layer, text = _read(path)
        if "rules" in layer:
            layer["rules"] = [*site.get("rules", ()), *_placed_rules(layer["rules"], path, text)]
        site = overlay(site, placed(layer, path, text))
    if faults := list(_faults(site)):
        raise InvalidInput(*faults)
    return site


def unread_settings(dag_folder: str, working_folder: str) -> list[Problem]:
    """A warning for a file in the working folder that its user may take to count for a DAG elsewhere."""
    path = os.path.join(working_folder, FILE_NAME)
    if os.environ.get("DAGMAN_SETTINGS") or os.path.exists(os.path.join(dag_folder, FILE_NAME)):
        return []
    message = "these settings do not count, since the DAG file is in another folder"
    hint = f"To use them, copy the file to {dag_folder}, or name it in DAGMAN_SETTINGS."
    return [Problem(message, Place(path), hint, warning=True)] if os.path.exists(path) else []


def state_folder() -> str:
    """Where the user's own records are kept. With no home folder, it is a path at which nothing can be made."""
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(os.devnull if base.startswith("~") else base, "dagman")


def _read(path: str) -> tuple[Site, str]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            site = tomllib.loads(text := file.read())
    except OSError as error:
        problem = Problem(f"cannot read the settings: {error.strerror}", Place(path), "Check the path.")
    except (ValueError, RecursionError) as error:
        problem = Problem(f"not valid TOML: {error}", Place(path), "Mend the file, and save it as UTF-8.")
    else:
        return site, text
    raise InvalidInput(problem)


def _placed_rules(rules: Any, path: str, text: str) -> list[tuple[dict[str, Any], str, int]]:
    """Each table with its file and line, by which messages name a rule."""
    headings = re.finditer(r"""^[ \t]*\[\[?[ \t]*["']?rules["']?[ \t]*\]""", text, re.M)
    lines = [text.count("\n", 0, found.start()) + 1 for found in headings]
    if not (isinstance(rules, list) and all(isinstance(rule, dict) for rule in rules)):
        hint = "Begin each rule with a line [[rules]], in two pairs of brackets."
        raise InvalidInput(
            Problem('"rules" must be a list of tables', Place(path, min(lines, default=0)), hint)
        )
    return [(rule, path, lines[n] if len(lines) == len(rules) else 0) for n, rule in enumerate(rules)]


def _faults(site: Site) -> Iterator[Problem]:
    """A misspelt `backend` would run a cluster's jobs on its login node."""
    tables = {*RUN_TABLES, *TRANSFER_TABLES, *BUNDLED_BACKENDS, "stork"}
    for key, value in site.items():
        if key in TOP_SETTINGS:
            if not isinstance(value, str):
                yield Problem(
                    f"{key} must be text in quotes", place_of(site, key), f"Write {TOP_SETTINGS[key]}."
                )
        elif key == "rules":
            continue
        elif key in tables:
            if not isinstance(value, dict):
                yield Problem(
                    f'"{key}" must be a table', place_of(site, key), f"Write its keys under [{key}]."
                )
        elif not isinstance(value, dict):
            otherwise = (
                "Only backend and notify stand at the top. Put it under its table, such as [dag] or [slurm]."
            )
            yield Problem(
                f'there is no setting "{key}"',
                place_of(site, key),
                did_you_mean(key, {*TOP_SETTINGS, *tables, "rules"}, otherwise),
            )
        elif "type" not in value and key not in (installed := _installed_backends()):
            otherwise = (
                'For a backend under a name of your own, give the table a type, such as type = "slurm".'
            )
            hint = did_you_mean(key, {*tables, *installed}, otherwise)
            yield Problem(f"there is no table [{key}]", place_of(site, key), hint)
    categories = site.get("categories")
    for name, table in categories.items() if isinstance(categories, dict) else ():
        example = f'Write backend = "local" under [categories.{name}].'
        if not isinstance(table, dict) or not isinstance(table.get("backend", ""), str):
            message = f"categories.{name} must be a table that names a backend"
            yield Problem(message, place_of(site["categories"], name), example)
            continue
        for key in table.keys() - {"backend"}:
            otherwise = "It takes only backend. A category's limit is MAXJOBS in the DAG file."
            yield Problem(
                f'[categories.{name}] has no setting "{key}"',
                place_of(table, key),
                did_you_mean(key, ["backend"], otherwise),
            )


def _installed_backends() -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group=BACKEND_ENTRY_POINTS).names
