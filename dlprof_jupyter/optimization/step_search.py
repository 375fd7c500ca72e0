"""The search on a function that runs one step, which is raced as it stands."""

from collections.abc import Callable, Sequence

from dlprof_jupyter.base.progress import Deadline
from dlprof_jupyter.machine.allocator import KEEP_MEMORY, keeps_memory
from dlprof_jupyter.optimization.earlier_searches import EarlierSearch
from dlprof_jupyter.optimization.judge import judging
from dlprof_jupyter.optimization.layers import raw_access
from dlprof_jupyter.optimization.outcomes import SearchResult, Trial
from dlprof_jupyter.optimization.request import Request
from dlprof_jupyter.optimization.runner import Runner
from dlprof_jupyter.optimization.search import RemedySearch
from dlprof_jupyter.optimization.subject import Subject
from dlprof_jupyter.trials.copying import snapshot_of
from dlprof_jupyter.trials.pool import Pool

Show = Callable[[str, Sequence[Trial]], None]
"""Is told what is being tried, and the trials so far."""

# A function that calls the model over and over for longer is too slow to be raced whole.
_LONGEST_SHARE = 1 / 30


def pool_like_the_caller(deadline: Deadline) -> Pool:
    memory = KEEP_MEMORY if keeps_memory() else {}
    return Pool(deadline, environment={**memory, **raw_access.environment_of_workers()})


def search_step(
    subject: Subject, request: Request, deadline: Deadline, show: Show, may_be_a_job: bool
) -> SearchResult:
    """Raises NotOneStep."""
    with (
        snapshot_of(*subject) as snapshot,
        pool_like_the_caller(deadline) as pool,
        judging(request, [subject.model], pool) as judge,
    ):
        longest = request.budget * _LONGEST_SHARE if may_be_a_job else None
        runner = Runner(pool, snapshot, judge, longest)
        search = RemedySearch(runner, deadline, request.allowed, show)
        earlier = EarlierSearch(subject.model, runner.work(), request)
        earlier.replace(found := search.run(request.remedies, earlier.found))
        return found
