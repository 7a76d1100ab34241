import pytest

import xkern
from support.targets import require


@pytest.fixture
def on(target):
    """The test's target, whose backend runs every call in the test."""
    with xkern.options(backend=require(target).backend), target.precision():
        yield target
