import pytest

from xkern import _dispatch, _routing


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A device to stream through. The host stands in for a GPU, with plain copies for the bus."""
    pytest.importorskip("torch")
    if request.param == "cpu":
        monkeypatch.setattr(_routing, "_targets", lambda options, device: options.device or ())
    _dispatch._runners.clear()
    yield request.param
    _dispatch._runners.clear()
