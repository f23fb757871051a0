"""Which package provides a scheme, and how to get it."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import fsspec
from fsspec.registry import known_implementations

from dagman.common.problems import nearest
from dagman.common.transfer_errors import PermanentError

# Each extra of pyproject.toml: the module that it installs, and its schemes.
EXTRAS = {
    "xrootd": ("fsspec_xrootd", ("root",)),
    "pelican": ("pelicanfs", ("osdf", "pelican")),
    "azure": ("adlfs", ("az", "abfs", "abfss")),
    "gcs": ("gcsfs", ("gs", "gcs")),
}


def check_installed(scheme: str, built_in: Iterable[str] = ()) -> None:
    if scheme in fsspec.registry:
        return
    for extra, (module, schemes) in EXTRAS.items():
        if scheme in schemes and not find_spec(module):
            raise PermanentError(f"{scheme}:// needs a plug-in. Install it: pip install 'dagman[{extra}]'")
    if scheme not in known_implementations:
        known = [
            *built_in,
            *known_implementations,
            *(one for _, schemes in EXTRAS.values() for one in schemes),
        ]
        guess = nearest(scheme, known)
        hint = f"Did you mean {guess}://?" if guess else "Install the fsspec plug-in that provides it."
        raise PermanentError(f"no protocol is named {scheme}. {hint}")
    if not find_spec(package := _package_of(scheme)):
        advice = known_implementations[scheme].get("err", "Install it")
        raise PermanentError(f"{scheme}:// needs the Python package {package}. fsspec says: {advice}")


def file_system_class(scheme: str) -> Any:
    check_installed(scheme)
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:  # a library that the plug-in needs
        package = (getattr(error.__cause__, "name", None) or _package_of(scheme)).partition(".")[0]
        raise PermanentError(
            f"{scheme}:// needs the Python package {package}. fsspec says: {error}"
        ) from None


def _package_of(scheme: str) -> str:
    return str(known_implementations[scheme]["class"]).partition(":")[0].partition(".")[0]
