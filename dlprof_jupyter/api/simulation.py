"""`dl.simulate`."""

from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.simulation import simulating
from dlprof_jupyter.simulation.results import SimulationData
from dlprof_jupyter.views.simulation import simulation, summary


class Simulation(Result, SimulationData):
    """One simulated step of a steady run."""

    _summary, _view = summary, simulation


simulate = returning(Simulation, simulating.simulate)
