"""Recording code while it runs."""

is_recording = False
"""True for the whole of a recording, also while torch's profiler rests between windows."""
