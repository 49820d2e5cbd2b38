"""Tasks: each module defines a task's targets, head, loss, prediction and metrics."""
