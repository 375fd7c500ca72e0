"""`dl.simulate`."""

from collections.abc import Iterable

from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.simulation import simulating
from dlprof_jupyter.simulation.results import SimulationData
from dlprof_jupyter.views.blocks import Block
from dlprof_jupyter.views.simulation import summary


class Simulation(Result, SimulationData):
    """One simulated step of a steady run."""

    def _summary(self) -> Iterable[Block]:
        return summary(self)


simulate = returning(Simulation, simulating.simulate)
