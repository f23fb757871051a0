"""The pool: one process that runs many tasks on a host."""
