"""The built-in functions. Importing one of these modules enters its functions in the table."""

from dagman.language.classad.functions import (  # noqa: F401
    expressions,
    lists,
    numbers,
    patterns,
    stringlists,
    strings,
    times,
)
from dagman.language.classad.functions.table import call

__all__ = ["call"]
