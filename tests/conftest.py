import gc
import os
import tempfile
from unittest import mock

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="cpu rehearses the tests that need a GPU")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every module and test
    gc.set_threshold(200_000, 20, 100)  # a trace makes many objects that live as long as it does


def pytest_runtest_setup(item):
    rehearsed = item.config.getoption("device") == "cpu" and "device" in item.fixturenames
    rehearsed &= "device" not in getattr(getattr(item, "callspec", None), "params", ())
    if item.get_closest_marker("gpu") and not (rehearsed or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device(request):
    return request.config.getoption("device")


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Runs and MuJoCo write into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def own_environment_variables():
    """Some packages set variables on import, which the processes of later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_directory():
    """A run that fails leaves its training there. The name is short, for the sockets in it."""
    with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as path:
        tempfile.tempdir = path
        yield
    tempfile.tempdir = None
