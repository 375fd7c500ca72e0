"""Tells a Python loop of small operators from a few large ones, without stopping the profiler.

torch does not say how many events it holds. But the timer is answered between two calls, so a
prompt answer means short calls, and short calls mean many events.
"""

# Getting the interpreter back alone takes a tenth of this, and half on a busy machine.
_PROMPT_NS = 100_000
# With the timer asking every 10 ms: a dense loop, or one that also has longer calls in it.
_IN_A_ROW, _IN_ALL = 4, 30


class LoopDetector:
    def __init__(self) -> None:
        self._in_a_row = self._in_all = 0

    def note_answer(self, delay_ns: int) -> None:
        if delay_ns < _PROMPT_NS:
            self._in_a_row += 1
            self._in_all += 1
        else:
            self._in_a_row = 0

    @property
    def sees_a_loop(self) -> bool:
        return self._in_a_row >= _IN_A_ROW or self._in_all >= _IN_ALL
