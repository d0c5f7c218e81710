import os
import signal

import pytest
import torch

import heed
from data.sources import demo_text
from tests.support import TINY


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with Ctrl-C ignored, and Heed would leave it so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """A GPU where there is one, and always the CPU on the plain path, which is the GPU's."""
    if request.param == "cpu":
        monkeypatch.setenv("HEED_TUNING", "0")
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_bytes(demo_text()[:60_000].encode())
    return path


@pytest.fixture(scope="session")
def run(book, tmp_path_factory):
    """A trained run. Tests only read it."""
    folder = tmp_path_factory.mktemp("runs") / "book"
    heed.train(book, out=folder, **TINY | {"steps": 120, "eval_every": 40})
    return folder


@pytest.fixture(scope="session")
def lm(run):
    return heed.load(run, device="cpu")


@pytest.fixture
def cli(capsys):
    """Run `heed ...` in this process, and return what it printed."""

    def call(*arguments):
        capsys.readouterr()
        heed.dispatch([str(argument) for argument in arguments])
        return capsys.readouterr()

    return call
