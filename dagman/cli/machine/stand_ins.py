"""`dag stand-ins`."""

import os
import shlex
from typing import Annotated

import typer


def stand_ins(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="Where to write them.", show_default=False)],
) -> None:
    """Write condor_submit, condor_q and their kin into a folder.

    They are for tools and scripts that call them, and count only once you put the folder on PATH.
    They use the backend that dagman.toml names.
    """
    from dagman.condor.stand_in_scripts import MODULES, write_stand_ins

    write_stand_ins(folder)
    print(f"Wrote {', '.join(sorted(MODULES))}. To use them:")
    print(f'  export PATH={shlex.quote(os.path.abspath(folder))}:"$PATH"')
