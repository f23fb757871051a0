"""Moving URLs with the job's own `transfer_plugins`, by HTCondor's protocol for plug-ins that take many files."""

from __future__ import annotations

import os
import re
from typing import Sequence

from ..protocol import OUTPUT_TRANSFER, Hold, Shape
from .scratch import JOB_AD, MACHINE_AD, end_of_file
from .urls import shown

_VERDICT = re.compile(r'"(?:\\.|[^"\\])*"|\bTransferSuccess\s*=\s*(\w+)', re.I)  # not one inside a string
_ERROR = re.compile(r'\bTransferError\s*=\s*"((?:\\.|[^"\\])+)"', re.I)


def move_by_plugins(
    pairs: Sequence[tuple[str, str]], shape: Shape, sandbox: str, hold_code: int
) -> list[tuple[str, str]]:
    """Each pair is a source and its target. Returns those that no plug-in is for."""
    is_upload = hold_code == OUTPUT_TRANSFER
    by_scheme = {scheme: plugin for scheme, plugin in shape.plugins}  # noqa: C416 - they arrive as lists
    work: dict[str, list[tuple[str, str]]] = {}
    others = []
    for source, target in pairs:
        url, path = (target, source) if is_upload else (source, target)
        if plugin := by_scheme.get(url.partition("://")[0].lower()):
            work.setdefault(plugin, []).append((url, path))
        else:
            others.append((source, target))
    for plugin, files in work.items():
        if cause := _run(os.path.join(shape.folder, plugin), files, sandbox, is_upload):
            more = f" and {len(files) - 1} more" if len(files) > 1 else ""
            what = f"{'send' if is_upload else 'fetch'} {shown(files[0][0])}{more}"
            raise Hold(hold_code, f"the plug-in {plugin} did not {what}: {cause}. Check transfer_plugins.", 1)
    return others


def _run(plugin: str, files: Sequence[tuple[str, str]], sandbox: str, is_upload: bool) -> str:
    """Why it failed, if it did. It has succeeded only if it says so of each file."""
    import shutil
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(prefix="dagman-plugin-") as folder:
        asked, answered, said = (os.path.join(folder, name) for name in (".in", ".out", ".said"))
        with open(asked, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines(
                f"[ LocalFileName = {_quoted(path)}; Url = {_quoted(url)} ]\n" for url, path in files
            )
        open(answered, "w").close()
        ads = {"_CONDOR_JOB_AD": JOB_AD, "_CONDOR_MACHINE_AD": MACHINE_AD}
        try:
            if not os.access(plugin, os.X_OK):
                plugin = shutil.copy(plugin, folder)
                os.chmod(plugin, 0o700)
            with open(said, "wb") as streams:
                code = subprocess.call(
                    [plugin, "-infile", asked, "-outfile", answered, *(["-upload"] if is_upload else [])],
                    stdin=subprocess.DEVNULL,
                    stdout=streams,
                    stderr=streams,
                    cwd=sandbox,
                    env={**os.environ, **{name: os.path.join(sandbox, ad) for name, ad in ads.items()}},
                )
        except OSError as error:
            return f"it cannot start: {error.strerror}"
        with open(answered, encoding="utf-8", errors="replace") as file:
            answer = file.read()
        last_words = end_of_file(said).decode(errors="replace").strip().rpartition("\n")[2]
    verdicts = [word.lower() == "true" for word in _VERDICT.findall(answer) if word]
    if not code and all(verdicts) and len(verdicts) >= len(files):
        return ""
    if found := _ERROR.search(answer):
        return re.sub(r"\\(.)", r"\1", found[1])[:300].rstrip(".")
    if code:
        return f"it ended with status {code}" + (f": {last_words[:300].rstrip('.')}" if last_words else "")
    return f"it reported TransferSuccess = true for {sum(verdicts)} of {len(files)}"


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
