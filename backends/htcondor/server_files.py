"""Keeping the files on servers that HTCondor's own uploads would replace. `stork.foreign_files` does the work."""

import os
import sys
from collections.abc import Callable, Sequence

from dagman._backends.worker.files.url_process import StorkFailed, StorkProcess
from dagman._backends.worker.files.urls import for_upload, is_url
from dagman.backend import Context, Launch
from dagman.common.kept_files import UPLOADS
from dagman.common.problems import printable
from dagman.job import Job
from dagman.language.submit.clashes import targets_on_servers


class ServerFiles:
    def __init__(self, context: Context) -> None:
        self._uploads = os.path.join(os.path.dirname(context.folder), UPLOADS)
        self._site_folder = context.site_folder
        self._looked_at: set[str] = set()  # folders, in which a new file may since be an upload under way
        self._uploaded: set[str] = set()

    def keep(self, launches: Sequence[Launch], meanwhile: Callable[[], None]) -> dict[str, str]:
        """Returns, by tag, why a launch must not be submitted."""
        wanted = {launch.tag: set(_targets(launch.job)) - self._looked_at for launch in launches}
        if not (urls := {url for some in wanted.values() for url in some}):
            return {}
        self.note(meanwhile)
        faults = self._ask("keep", urls, meanwhile)
        self._looked_at.update(url for url in urls - faults.keys() if url.endswith("/"))
        return {tag: faults[url] for tag, some in wanted.items() for url in some if url in faults}

    def has_ended(self, job: Job) -> None:
        self._uploaded.update(_targets(job))

    def note(self, meanwhile: Callable[[], None]) -> None:
        """What the ended jobs have sent is the workflow's own. A failure costs the next run a needless copy."""
        if self._uploaded:
            urls, self._uploaded = self._uploaded, set()
            self._ask("note", urls, meanwhile)

    def _ask(self, kind: str, urls: set[str], meanwhile: Callable[[], None]) -> dict[str, str]:
        process = StorkProcess(sys.executable, self._site_folder, meanwhile, has_own_session=True)
        try:
            return dict(process.ask(kind, self._uploads, sorted(urls)))
        except OSError as error:
            cause = error.strerror
        except StorkFailed as failure:
            cause = printable(str(failure))
        return dict.fromkeys(urls, f"cannot look for files that its uploads would replace: {cause}")


def _targets(job: Job) -> list[str]:
    """A URL that ends in a slash stands for all files at the top of that folder, since any may be replaced."""
    transfer = job.transfer
    if not (transfer.destination or transfer.remaps or "://" in f"{job.output}{job.error}"):
        return []
    urls = [url for url in targets_on_servers(job) if url not in transfer.inputs]  # which it may update
    is_unlisted = transfer.outputs is None or any(name.endswith("/") for name in transfer.outputs)
    if is_unlisted and transfer.destination and is_url(transfer.destination):
        urls.append(f"{transfer.destination.rstrip('/')}/")
    return [for_upload(url) for url in urls if not url.startswith("file:")]
