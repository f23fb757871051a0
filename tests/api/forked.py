"""For the calls of `test_warm_calls`. A job imports the module of each function that it uses, so this one is small."""

import os


def is_forked():
    import lib

    return os.getpid() != lib.PID
