"""The worker as one file that `python3` runs."""

from __future__ import annotations

import io
import os
import zipfile


def zip_bytes() -> bytes:
    """The same bytes for the same source, so that a hash of them can name the file."""
    folder = os.path.dirname(os.path.abspath(__file__))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), "from worker.main import main\n\nmain()\n")
        for name in sorted(os.listdir(folder)):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb") as file:
                    archive.writestr(zipfile.ZipInfo(f"worker/{name}"), file.read())
    return buffer.getvalue()
