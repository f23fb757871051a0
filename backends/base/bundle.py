"""The worker as one file that `python3` runs."""

import io
import zipfile
from pathlib import Path

from dagman._backends import worker


def zip_bytes() -> bytes:
    """The same bytes for the same source, so that a hash of them can name the file."""
    folder = Path(worker.__file__).parent
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), "from worker.main import main\n\nmain()\n")
        for path in sorted(folder.rglob("*.py")):
            archive.writestr(zipfile.ZipInfo(str(path.relative_to(folder.parent))), path.read_bytes())
    return buffer.getvalue()
