"""Keeping and noting files on servers around an upload that another program makes, as HTCondor's plug-ins do."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from dagman.common.problems import DagmanError
from dagman.common.transfer_errors import PermanentError, TransferError
from stork.fetch import Fetcher
from stork.transfer.driver_cache import BorrowedDrivers
from stork.transfer.uploads import Uploads
from stork.urls import Url

_MOST_BYTES_ON_SUSPICION = 1 << 30


def keep(fetcher: Fetcher, folder: str, urls: list[str]) -> dict[str, str]:
    """Returns, by URL, why it must not be written to."""
    faults = {}
    for text in urls:
        try:
            fetcher.briefly(partial(_keep, fetcher, folder, text))
        except TransferError as error:
            faults[text] = f"cannot keep a file that its uploads may replace: {error}"
    return faults


def note(fetcher: Fetcher, folder: str, urls: list[str]) -> dict[str, str]:
    with suppress(TransferError):  # a server that is away would hold up each of the others as long
        for text in urls:
            for url in list(_files_at(fetcher, text)):
                with BorrowedDrivers(fetcher.drivers) as loan:
                    Uploads(folder, loan.borrow(url)).note()
    return {}


def _keep(fetcher: Fetcher, folder: str, text: str) -> None:
    foreign = []
    for url in list(_files_at(fetcher, text)):
        with BorrowedDrivers(fetcher.drivers) as loan:
            uploads = Uploads(folder, loan.borrow(url))
            if (there := uploads.look()) and not uploads.is_noted(there):
                foreign.append((url, there))
    if text.endswith("/") and sum(there.size or 0 for _, there in foreign) > _MOST_BYTES_ON_SUSPICION:
        raise PermanentError(
            "holds over 1 GiB that this workflow did not make, and the job may send any name. "
            "List its outputs in transfer_output_files, or give it a folder of its own.",
            Url.parse(text),
        )
    for url, there in foreign:
        with BorrowedDrivers(fetcher.drivers) as loan:
            Uploads(folder, loan.borrow(url)).keep(there)


def _files_at(fetcher: Fetcher, text: str) -> Iterator[Url]:
    """The file, or all in the folder, or those at its top if it ends in a slash.
    None if this machine has no plug-in for the scheme, or is shown nothing."""
    try:
        url = Url.parse(text)
        with BorrowedDrivers(fetcher.drivers) as loan, loan.borrow(url) as driver:
            there = driver.find(url)
            folders = [url] if there and there.is_folder else []
            yield from [url] if there and not folders else []
            while folders:
                for name, info in driver.entries(inner := folders.pop()):
                    if not info.is_folder:
                        yield inner.child(name)
                    elif not (url.is_folder or info.is_link):
                        folders.append(inner.child(name))
    except DagmanError as error:
        if isinstance(error, TransferError) and not isinstance(error, PermanentError):
            raise
