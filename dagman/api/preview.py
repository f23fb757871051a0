"""`Workflow.plan`: what a run would do, from files that are written to a temporary folder."""

import os
import tempfile
from collections.abc import Sequence

from dagman.api.writing.files import WorkflowFiles
from dagman.graph.model import Dag
from dagman.graph.spec import Kind
from dagman.loading.dags import Loader
from dagman.results.planning.preview import preview
from dagman.settings import Options


def planned_reasons(options: Options, folder: str, files: WorkflowFiles | None) -> dict[str, str]:
    """With no `files`, the DAG file is read as it is."""
    with tempfile.TemporaryDirectory(prefix="dagman-plan-") as drafts:
        if files:
            files.save_texts(drafts)
        loader = _DraftLoader(options, folder, drafts)
        return preview(loader, loader.root()).reasons


class _DraftLoader(Loader):
    """Reads each DAG and submit file from the folder `drafts` if it is there, as if it stood in the real one."""

    def __init__(self, options: Options, folder: str, drafts: str) -> None:
        super().__init__(options, folder)
        self._drafts = drafts

    def read(self, files: Sequence[str], folder: str) -> Dag:
        if folder != self.folder or not (draft := self._draft_of(files[0])):
            return super().read(files, folder)
        dag = super().read([draft], folder)
        dag.files = (os.path.join(folder, files[0]),)
        graph, in_place_of = dag.graph, dict[str, str]()
        for node, source in enumerate(graph.sources):
            if isinstance(source, str) and graph.specs[node].kind is not Kind.SUBDAG:
                # They are named by their content, so one that is there is right.
                if source not in in_place_of:
                    is_there = os.path.exists(os.path.join(folder, source))
                    in_place_of[source] = source if is_there else self._draft_of(source) or source
                graph.sources[node] = in_place_of[source]
        return dag

    def read_root(self, files: Sequence[str]) -> Dag:
        return self.read(files, self.folder) if self._draft_of(files[0]) else super().read_root(files)

    def _draft_of(self, path: str) -> str | None:
        draft = os.path.normpath(os.path.join(self._drafts, path))
        return draft if draft.startswith(self._drafts + os.sep) and os.path.isfile(draft) else None
