import os
from pathlib import Path

import pytest

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


@pytest.fixture(scope="session")
def reference():
    """The folder of public data with NONMEM's and lme4's answers."""
    if not REFERENCE.is_dir():
        reason = "the reference data are not in ../shared/reference"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return REFERENCE


@pytest.fixture(scope="session")
def example():
    """The simulated cohort that ships with the project."""
    return Path(__file__).parents[1] / "data" / "example.csv"


def pytest_configure(config):
    """Compiling takes most of the suite's time, so its processes share what they compile."""
    cache = config.rootpath / ".pytest_cache" / "jax"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
