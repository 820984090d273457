import logging
from types import SimpleNamespace

import pytest

from headrace.calibration import probe
from headrace.engine import prediction


@pytest.fixture(scope="module")
def forecast():
    """Takes the planner's place, so that no choice hangs on the speed of this machine."""
    told = SimpleNamespace(seconds_per_token=1.0)

    def predictor(engine, machine):
        return lambda tokens, past: SimpleNamespace(seconds=tokens * told.seconds_per_token)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "this_machine", lambda device: None)
        patch.setattr(prediction, "Predictor", predictor)
        yield told


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "headrace")
    return caplog
