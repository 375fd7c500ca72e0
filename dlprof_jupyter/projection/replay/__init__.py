"""Running single operators alone in a worker process, and remembering their times."""
