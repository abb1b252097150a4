"""The trainer that all tasks share. It knows a task only through the `Task` protocol in task.py."""
