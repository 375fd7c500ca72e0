import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

# The copy's clock is planted: a step costs a millisecond for each thread.
SEARCH = """%load_ext dlprof_jupyter
import torch
from dlprof_jupyter.threads import process_options
process_options.options_here = lambda *_, **__: []
def plant_clock():
    from dlprof_jupyter.threads import step_copy
    step_copy.sample = lambda *_, **__: [float(torch.get_num_threads())]"""

# No timing decides the plan, and even these small operators are spread.
SCHEDULE = """import torch
from dlprof_jupyter.scheduler import learner, policy
policy.IN_PYTHON = policy.IN_NATIVE_CODE = policy.Costs(0, 0, 0, 8)
policy.variants = lambda cores, pools, *_: [policy.Variant(pools or 2, 1, False)]
class PlanWins(learner.Race):
    def _judge(self):
        self.winner = 1 if all(self._turns) else None
learner.Race = PlanWins
towers, x = [torch.nn.Linear(64, 64) for _ in range(4)], torch.ones(8, 64)
fast = torch.compile(lambda x: torch.cat([one(x) for one in towers]), backend='dlprof')"""
TRAIN = "for _ in range(50): fast(x).sum().backward()"


def test_auto_tune_draws_the_curve_and_moves_the_slider(lab):
    lab.open([SEARCH, "plant_clock()"])
    lab.run(0)
    expect(lab.slider("Intra")).to_have_value("2")
    lab.select(1)
    lab.panel.get_by_role("button", name="Auto-tune cell 2").click()
    expect(lab.panel).to_contain_text("intra=1 is faster than intra=2: 2.00×", timeout=90_000)
    expect(lab.slider("Intra")).to_have_value("1")
    lab.tab("Tuning")
    for text in ("Thread curve", "2.00 ms to 2.00 ms", "Width guideline"):
        expect(lab.panel).to_contain_text(text)
    expect(lab.panel.locator(".bk-Figure")).to_have_count(1)


def test_the_schedule_is_drawn_and_follows_the_inter_op_slider(lab):
    lab.open([SCHEDULE, TRAIN])
    lab.run(0)
    lab.slider("Inter").fill("3")
    expect(lab.panel).to_contain_text("Scheduler's pools: 3;")
    lab.run(1)
    lab.tab("Schedule")
    for text in ("“3 pools × 1 throughout”", "Backward schedule by core", "addmm 64, 8×64, 64×64"):
        expect(lab.panel).to_contain_text(text)
    expect(lab.panel.locator(".bk-Figure")).to_have_count(3)

    lab.slider("Inter").fill("4")
    expect(lab.panel).to_contain_text("Scheduler's pools: 4;")
    lab.run(1)
    expect(lab.panel).to_contain_text("“4 pools × 1 throughout”")
