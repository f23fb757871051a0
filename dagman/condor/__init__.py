"""DAGMan's own files, in its formats: rescue files, save points, event logs, node status, DOT and metrics."""
