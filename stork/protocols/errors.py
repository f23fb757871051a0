"""The errors that several protocols raise, and the class of a system error."""

import errno

from dagman.common.transfer_errors import (
    NoSpace,
    NotFound,
    PermanentError,
    TransferError,
    TransientError,
    reason_of,
)

_LASTING = {
    errno.EACCES,
    errno.EEXIST,
    errno.EFBIG,
    errno.EILSEQ,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.EMLINK,
    errno.ENAMETOOLONG,
    errno.ENOSYS,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.ENOTSUP,
    errno.EPERM,
    errno.EROFS,
    errno.EXDEV,
}


class RangesRefused(TransientError):
    """The file has to move as one stream after all."""

    def __init__(self) -> None:
        super().__init__("the server does not send or take parts of a file")


class SourceChanged(TransientError):
    """What has arrived may mix two versions of the file."""

    def __init__(self) -> None:
        super().__init__("the file changed while it was being read")


def not_a_file() -> PermanentError:
    return PermanentError("is a folder, not a file. End its name with / to copy the files in it.")


def folder_in_the_way() -> PermanentError:
    return PermanentError(
        "is a folder, not a file. End its name with / to copy into it, or delete it if a file is to take its place."
    )


def file_in_the_way(name: str) -> PermanentError:
    return PermanentError(f"{name} is a file, not a folder. Delete it if a folder is to take its place.")


def cannot_rename(said: str) -> PermanentError:
    return PermanentError(
        f"the server took the file, and does not rename it: {said}. To write under the final name, "
        "copy again with --inplace (inplace = true in a submit file)."
    )


def already_there() -> PermanentError:
    return PermanentError("a different file is already there. Remove it, or let the transfer replace it.")


def explain_os_error(error: OSError) -> TransferError:
    if type(error).__module__ == "ssl":  # its numbers are not the system's
        return TransientError(f"the secure connection broke: {reason_of(error)}")
    if isinstance(error, FileNotFoundError):
        return NotFound()
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NoSpace(reason_of(error))
    if error.errno in _LASTING or isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError):
        return PermanentError(reason_of(error))
    return TransientError(reason_of(error))
