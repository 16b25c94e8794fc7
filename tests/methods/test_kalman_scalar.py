import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdmjax.errors import InputError
from tdmjax.inference.kalman.scalar import LogClearance, scalar_filter


def test_a_direct_reading_moves_the_mean_and_shrinks_the_variance():
    belief = LogClearance(0, 0.09).update(0.3, 0.04)
    assert_allclose(belief, (0.207692, 0.027692), atol=5e-7)
    assert_allclose(belief.predict(0.02), (0.207692, 0.047692), atol=5e-7)


def test_a_week_adds_variance_and_clearance_is_log_normal():
    belief = LogClearance(0.2342, 0.004840).predict(0.01)
    assert_allclose(belief, (0.2342, 0.01484), rtol=1e-12)
    expected = 5 * np.exp(0.2342 + np.array([-1.96, 0, 1.96]) * np.sqrt(0.01484))
    assert_allclose(belief.clearance(5, [0.025, 0.5, 0.975]), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_filter_equals_conditioning_the_joint_normal(seed):
    rng = np.random.default_rng(seed)
    readings, steps = rng.normal(0, 0.3, (6, 2)), rng.uniform(0, 0.05, 5)
    readings[rng.random((6, 2)) < 0.3] = np.nan
    noise, slopes = np.array([0.04, 0.1]), np.array([-1.0, 0.6])
    path = scalar_filter((0.1, 0.09), readings, noise, steps, slopes)
    spread = 0.09 + np.append(0, steps.cumsum())
    for now in range(6):
        when, kind = np.nonzero(~np.isnan(readings[: now + 1]))
        slope = slopes[kind]
        joint = np.outer(slope, slope) * np.minimum.outer(spread[when], spread[when])
        gain = np.linalg.solve(joint + np.diag(noise[kind]), slope * spread[when])
        assert_allclose(path.mean[now], 0.1 + gain @ (readings[when, kind] - 0.1 * slope))
        assert_allclose(path.variance[now], spread[now] - gain @ (slope * spread[when]))
    assert path.mean.dtype == np.float64


def test_no_readings_give_an_empty_path():
    assert scalar_filter((0, 0.09), [], 0.04, 0.01).mean.shape == (0,)


@pytest.mark.parametrize("variances", [-0.04, np.nan, [0.04] * 3, "much"])
def test_unusable_variances_are_refused(variances):
    with pytest.raises(InputError, match="variance"):
        scalar_filter((0, 0.09), [0.3, 0.2], variances, 0.01)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        ({0: 0.09}, r"Give both, as \(0, 0.09\)"),
        ({1: [[0.3], [0.2, 0.1]]}, "NaN where a reading is absent"),
        ({2: -0.3}, "the square of an SD"),
        ({2: [0.09] * 3}, "for all readings, each kind or each reading"),
        ({3: [0] * 3}, "for all transitions or for each"),
    ],
)
def test_each_refused_argument_works_when_given_as_advised(refused, words):
    advised = dict(enumerate([(0, 0.09), [[0.3, np.nan], [0.2, 0.1]], [0.3**2] * 2, [0]]))
    with pytest.raises(InputError, match=words):
        scalar_filter(*(advised | refused).values())
    # With equal variances and no drift, the mean is that of the prior's 0 and the readings.
    assert_allclose(scalar_filter(*advised.values()).mean, [0.3 / 2, 0.6 / 4])
