import pytest

from tsdiff_edge.evaluation import downstream, learners, measures


@pytest.fixture
def without_networks(monkeypatch):
    """Leave out the LSTM and the CNN, which take most of the time, where a test is about something else."""
    monkeypatch.setattr(measures, "_submit_networks", lambda *_: {})
    monkeypatch.setattr(
        downstream,
        "build_default_learners",
        lambda *arguments: learners.build_default_learners(*arguments)[:2],
    )
