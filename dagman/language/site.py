"""`dagman.toml`: the settings that belong to a site rather than to a workflow; and the user's own folders."""

import os
from typing import Any

from dagman.problems import InvalidInput, Place, Problem

FILE_NAME = "dagman.toml"

Site = dict[str, Any]


def read_site(folder: str) -> Site:
    """The settings in force for `folder`: its own file laid over the user's, or the one that
    `DAGMAN_SETTINGS` names. Each part of the product checks its own table."""
    if named := os.environ.get("DAGMAN_SETTINGS"):
        return _read(named)
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    site: Site = {}
    for path in (os.path.join(config_home, "dagman", FILE_NAME), os.path.join(folder, FILE_NAME)):
        if os.path.exists(path):
            site = overlay(site, _read(path))
    return site


def state_folder() -> str:
    """Where the user's own records are kept."""
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "dagman")


def _read(path: str) -> Site:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        problem = Problem(f"cannot read the settings: {error.strerror}", Place(path), "Check the path.")
    except (ValueError, RecursionError) as error:
        problem = Problem(f"not valid TOML: {error}", Place(path), "Mend the file, and save it as UTF-8.")
    raise InvalidInput(problem)


def overlay(below: Site, above: Site) -> Site:
    merged = dict(below)
    for key, value in above.items():
        both_tables = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = overlay(below[key], value) if both_tables else value
    return merged
