"""One package for each task, the registry that lists them, and the jobs that commands run on them."""
