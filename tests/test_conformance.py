"""The conformance suite, on every bundled backend."""

import pytest

from support.targets import MAIN, OTHERS, marks, require
from xkern import testing


def cases():
    for target in MAIN + OTHERS:
        for name, check in testing.checks(target.backend).items():
            # A check marked `every_library` is about arrays; the others are about kernels.
            if target in MAIN or getattr(check, "every_library", False):
                yield pytest.param(target, check, id=f"{target}-{name}", marks=marks(target))


@pytest.mark.parametrize(("target", "check"), list(cases()))
def test_conformance(target, check):
    check(require(target))
