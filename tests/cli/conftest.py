import pytest


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """A demo on the CPU hides the GPUs from its own process, which here is pytest's."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COURSE_DEVICE", "cpu")
