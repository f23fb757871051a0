"""Giving way to the owner of a borrowed machine.

    conditions, owner_files     on what terms it is lent, by the borrower's settings and the owner's own word
    keyboard, load              whether the owner is there; `terminals`, `input_devices` and `desktops` serve the first
    observer                    both together: may jobs start, and may they run?
    priority, suspension        what is done to processes
    watcher                     a process beside the pool that observes, and stops the jobs at once
    loan                        the pool's end: suspending, resuming and vacating its tasks
    status, sleeper             telling people the state, and putting a machine that we woke back to sleep

The pool gives itself the lowest priority, so that all it starts has that from the first instruction. It may then
get no CPU for a long time, which is why the watcher is a process of its own.
"""
