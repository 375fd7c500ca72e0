"""`dl.predict`."""

from dlprof_jupyter.api.result import Result, returning
from dlprof_jupyter.projection.prediction import step_time
from dlprof_jupyter.projection.results import PredictionData
from dlprof_jupyter.views.prediction import summary


class Prediction(Result, PredictionData):
    """The time of one warmed-up step that was not run."""

    _summary = summary


predict = returning(Prediction, step_time.predict)
