import gc
import os

import pytest

# JAX would otherwise take most of the GPU's memory from the other libraries.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import xkern
from xkern._interop.streams import device_names


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail, rather than skip, a GPU test that cannot run",
    )


def pytest_collection(session):
    # Compilers and frameworks make millions of objects, which each full collection would walk.
    if _without_gpu(session.config):
        gc.set_threshold(20_000, 10, 100)


def pytest_collection_finish(session):
    if _without_gpu(session.config):
        gc.freeze()


def _without_gpu(config):
    """The GPU's memory is held until its garbage is collected, so its tests keep the defaults."""
    return "not gpu" in config.option.markexpr


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not device_names():
        pytest.skip("there is no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.option.require_gpu:
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids this skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A skipped module may hold GPU tests."""
    report = yield
    if report.skipped and collector.config.option.require_gpu:
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids this skip: {report.longrepr}"
    return report


@pytest.fixture
def on(target):
    """The test's target, whose backend runs every call in the test."""
    from support.targets import require

    with xkern.options(backend=require(target).backend), target.precision():
        yield target
