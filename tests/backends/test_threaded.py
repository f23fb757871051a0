"""The thread of a backend."""

import threading

from dagman._backends.base.threaded import ThreadedBackend
from dagman.testing import Driver


class Ticking(ThreadedBackend):
    """A call and a timer take turns at waking it, and the timer is due almost at once."""

    on_submit = on_cancel = on_withdraw = on_adopt = lambda self, _: None

    def __init__(self, context):
        super().__init__(context)
        self.steps, self.has_ticked = 0, threading.Event()

    def step(self):
        self.steps += 1
        if self.steps == 20_000:
            self.has_ticked.set()
        elif self.steps % 2:
            self.call_soon(lambda: None)
        return None if self.has_ticked.is_set() else 1e-9


def test_a_step_that_is_due_at_once_is_never_slept_through(tmp_path):
    driver = Driver(Ticking, tmp_path)
    driver.submit()
    try:
        assert driver.backend.has_ticked.wait(120)
    finally:
        driver.finish()
