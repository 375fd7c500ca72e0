"""Running a copy of the user's code in worker processes, and timing one thing against another."""
