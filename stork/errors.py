"""Goes with its last importer."""

from dagman.common.transfer_errors import HostDown, PermanentError, TransferError

__all__ = ["HostDown", "PermanentError", "TransferError"]
