"""What every stand-in runs: `python -m dagman.stand_ins.main NAME WORDS...`."""

import io
import signal
import sys
from importlib import import_module

from dagman.common.problems import DagmanError, InvalidInput, printable
from dagman.common.system_errors import explaining_failures
from dagman.condor.stand_in_scripts import MODULES
from dagman.stand_ins.flags import HelpShown


def run(name: str, words: list[str]) -> int:
    """The stand-in's exit code. As HTCondor's tools do, it gives 1 for every error."""
    try:
        with explaining_failures("give the command again."):
            module, _, function = MODULES[name].partition(":")
            code: int = getattr(import_module(f"dagman.stand_ins.{module}"), function or "main")(words)
            sys.stdout.flush()
            return code
    except HelpShown:
        return 0
    except BrokenPipeError:  # the reader has gone, as `head` does
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except DagmanError as error:
        is_whole = isinstance(error, InvalidInput) or str(error).startswith("error: ")
        print(error if is_whole else f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(printable(f"error: {error.filename or name}: {error.strerror or error}"), file=sys.stderr)
    return 1


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # names are printed as the bytes that they are
    sys.exit(run(sys.argv[1], sys.argv[2:]))
