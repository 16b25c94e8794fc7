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
