"""The one process that writes a queue's database and moves its files.

A request is carried out as tasks: one for each file, and one to list a folder. `loop` runs on one thread:
it takes `orders` from the inbox, has the `task_store` record what happened, grants `space`, and commits all of
that at once. It keeps a short window of ready tasks with the `dispatcher`, whose threads start one after
another within the limits, each through `runner`, without waiting for a commit.
"""
