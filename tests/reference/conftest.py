import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture
def agree(request):
    """Compare with a reference, and print the largest difference, which `pytest -s` shows."""

    def check(ours, theirs, rtol=0.0, atol=0.0):
        ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
        assert_allclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=False)
        scale = np.where(theirs == 0, 1, np.abs(theirs)) if rtol else 1
        print(f" {request.node.name}: {np.max(np.abs(ours - theirs) / scale):.1e}")

    return check
