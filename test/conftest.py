import os
from collections import Counter
from pathlib import Path

# Before torch starts: one thread gives the same bits in every process, and the tests run side by side.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="disabled", GLOO_SOCKET_IFNAME="lo", ORT_DISABLE_TELEMETRY="1")
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # or a test's threads spin while another test has their core
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("at_start")), os.environ.get("PYTHONPATH")])
)

import pytest
from hypothesis import HealthCheck, settings

from ding_ext.cli.console import MEANT_BROADCASTS

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    """A loss that broadcasts (B,) against (B, 1) fails its test."""
    config.addinivalue_line("filterwarnings", "error:Using a target size")
    config.addinivalue_line("filterwarnings", "ignore:ding_ext's C kernels are not built")
    for pattern in MEANT_BROADCASTS:
        config.addinivalue_line("filterwarnings", f"ignore:{pattern}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            if seen[item.path, item.originalname] % 3:
                item.add_marker("slow")
            seen[item.path, item.originalname] += 1


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def public_data():
    if not os.environ.get("DING_EXT_PUBLIC_DATA"):
        pytest.skip("DING_EXT_PUBLIC_DATA does not name a folder of public logs")
    return Path(os.environ["DING_EXT_PUBLIC_DATA"])
