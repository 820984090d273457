import logging
from types import SimpleNamespace

import pytest

from headrace.calibration import probe
from headrace.engine import prediction


@pytest.fixture(scope="module")
def predictor():
    """Replaces the cost model, so that no decision depends on the speed of this machine."""
    settings = SimpleNamespace(seconds_per_token=1.0)

    def prefill(tokens, past):
        return SimpleNamespace(seconds=tokens * settings.seconds_per_token)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "this_machine", lambda device: None)
        patch.setattr(prediction, "cost_model_of", lambda *_: SimpleNamespace(prefill=prefill))
        yield settings


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "headrace")
    return caplog
