"""The step time of code that is not run."""
