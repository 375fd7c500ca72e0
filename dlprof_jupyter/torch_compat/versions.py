"""For features that the oldest torch lacks."""

import torch


def advice_on_older_than(version: str) -> str | None:
    is_older = torch.__version__ < version
    return (
        f"it needs torch {version} or newer, and this is {torch.__version__}" if is_older else None
    )
