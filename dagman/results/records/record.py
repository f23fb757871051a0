"""A result as the journal keeps it: what its node was, read and made."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple


class Stamp(NamedTuple):
    """How a file looked. A folder has the sum of its sizes, and a hash of its names and times as `modified_ns`."""

    size: int
    modified_ns: int = 0
    changed_ns: int = 0  # unlike the other time, no program can set it back
    digest: str = ""  # of the content, or of a server's ETag


ABSENT = Stamp(-1)
PRESENT = Stamp(-2)  # of what is known only to be there: a folder output, a lot
NOT_ASKED = -3  # the size of a remote file that its server was not asked about yet. Its time is the node's.
REPLACED = Stamp(-4)  # of a remote file that is newer than the node that read it

# By key: a path from the DAG file's folder, an absolute one, a URL without its secrets, or `lot:NAME`.
Stamps = Mapping[str, Stamp]
NO_FILES: Stamps = MappingProxyType({})
LOT = "lot:"
TICK_NS = 20_000_000  # by which a file's times can lag behind the clock
_STAMP_FIELDS = ("description", "inputs", "programs", "outputs")


class Result(NamedTuple):
    parameters: str = ""  # digests by what they are of, as in "command=5b1f0a77c2d4 inputs=90e1b2c3d4e5"
    numbers: Sequence[Any] = ()  # the `RunNumbers` that its submit file was expanded with
    # While the node's lines in the DAG and its submit file are as they were, so are the parameters, and the
    # file need not be expanded. That does not hold for one that `reads_more`, as with $ENV or `queue from`.
    lines: str = ""
    description: Stamps = NO_FILES
    reads_more: bool = False
    inputs: Stamps = NO_FILES
    programs: Stamps = NO_FILES
    outputs: Stamps = NO_FILES  # with each file that it put in a folder
    has_remote_files: bool = False  # among these. Their whole URLs are only in the description.
    touched: Sequence[str] = ()  # other files that it changed, and folders that it may have added to
    why: str = ""  # it ran again
    has_older_program: bool = False  # a rescue run went on with it after its program was edited
    edited_meanwhile: Sequence[str] = ()  # files that changed while it ran, with no sign that it wrote them
    perhaps_written: Sequence[str] = ()  # those of them with no sign either that it only read them
    salt: str = ""  # the name of the one in its parameters and in the keys of its URLs
    declared: Sequence[str] = ()  # until it succeeds: the outputs that it is to make

    def stored(self) -> dict[str, Any]:
        """The fields that are not empty."""
        return dict(compress(zip(self._fields, self, strict=True), self))


def read_result(stored: Any) -> Result:
    """From what `Result.stored` gave, as it was just decoded. That is used up."""
    for name in _STAMP_FIELDS:
        if files := stored.get(name):
            for key, stamp in files.items():
                files[key] = tuple.__new__(Stamp, stamp)  # in a third of the time of Stamp(*stamp)
    return Result(**stored)


def digest_of(value: object) -> str:
    """Of a value made of texts, numbers, tuples and lists."""
    return blake2b(ascii(value).encode(), digest_size=6).hexdigest()


def parts_of(parameters: str) -> dict[str, str]:
    return {name: digest for name, _, digest in (part.partition("=") for part in parameters.split())}


def is_remote(key: str) -> bool:
    return "://" in key
