"""How much of a job is done, where a framework on the stack knows it."""

import inspect
from typing import Any


def share_done() -> float | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("train", "fit") and (share := _of(frame.f_locals.get("self"))):
            return share
    return None


def _of(trainer: Any) -> float | None:
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).mro()}
    if ("transformers", "Trainer") in classes:
        done, total = trainer.state.global_step, trainer.state.max_steps
    elif classes & {("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}:
        done, total = trainer.global_step, trainer.estimated_stepping_batches
    else:
        return None
    return done / total if 0 < done <= total else None
