"""Moving a task's files on its host."""
