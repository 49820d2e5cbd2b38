import numpy as np
import pytest

from meshmae_jax.tasks.calibration import compute_half_widths, fit_rescaling, fit_temperature, rescale_probabilities
from meshmae_jax.tasks.kernel_regression import apply_kernel_model, fit_kernel_model, fit_linear_model
from meshmae_jax.tasks.scores import compute_auc
from meshmae_jax.tasks.target_transform import apply_transform, choose_transform, invert_transform


def test_kernel_model_learns_from_descriptors_and_its_residuals_match_new_errors():
    rng = np.random.default_rng(0)
    inputs, descriptors = rng.normal(size=(400, 2)), rng.normal(size=(400, 3))
    targets = np.column_stack([np.sin(descriptors[:, 0]) + 0.1 * rng.normal(size=400), 5 * inputs[:, 1]])
    observed = np.where(np.arange(200)[:, None] % [3, 1000] == 1, np.nan, targets[:200])
    model, residuals = fit_kernel_model(inputs[:200], descriptors[:200], observed, np.arange(200))
    errors = np.abs(apply_kernel_model(model, inputs[200:], descriptors[200:]) - targets[200:]).mean(axis=0)
    assert errors[0] < 0.15 and errors[1] < 1e-3
    assert np.nanmean(np.abs(residuals[:, 0])) == pytest.approx(errors[0], rel=0.25)
    assert np.array_equal(np.isnan(residuals), np.isnan(observed))


def test_residuals_leave_out_whole_groups():
    rng = np.random.default_rng(0)
    inputs, targets = (rng.normal(size=(20, width)).repeat(3, axis=0) for width in (40, 1))
    assert np.abs(fit_linear_model(inputs, targets, np.arange(60))[1]).mean() < 0.01
    assert np.abs(fit_linear_model(inputs, targets, np.arange(60) // 3)[1]).mean() > 0.5


@pytest.mark.parametrize("distort", [np.exp, np.sinh, lambda x: -np.exp(x), lambda x: 1e6 + x])
def test_transform_makes_heavy_tails_about_linear_and_is_invertible(distort):
    normal = 2 * np.random.default_rng(0).normal(size=500)
    transform = choose_transform(distort(normal), "y", lambda values: values - values.mean())
    transformed = apply_transform(distort(normal), transform)
    assert abs(np.corrcoef(normal, transformed)[0, 1]) > 0.98
    np.testing.assert_allclose(invert_transform(transformed, transform), distort(normal), rtol=1e-9)


@pytest.mark.parametrize("count", [4, 19, 200])
def test_half_widths_cover_nine_in_ten(count):
    residuals = np.random.default_rng(0).normal(size=(count + 1, 4000))
    assert np.mean(np.abs(residuals[0]) <= compute_half_widths(residuals[1:])) == pytest.approx(0.9, abs=0.015)


def test_temperature_undoes_overconfidence_and_never_gives_certainty():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 4))
    assert fit_temperature(5 * logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)) == pytest.approx(5, rel=0.1)
    assert 1 / (1 + np.exp(-1 / fit_temperature(np.eye(2)[[0, 1] * 4], np.array([0, 1] * 4)))) == pytest.approx(
        0.9, 0.02
    )


def test_rescaling_recovers_a_rare_class_that_an_overfitted_model_never_predicts():
    rng = np.random.default_rng(0)
    labels = (rng.random(5000) < 0.05).astype(int)
    positive = 1 / (1 + np.exp(-4 * (rng.normal(size=(2, 1)) * 0.1 + rng.normal(size=5000) + 2 * labels - 5)))
    probabilities = np.stack([1 - positive, positive], axis=-1).astype(np.float32)
    assert probabilities.mean(axis=0).argmax(axis=1)[labels == 1].mean() < 0.02
    predictions = (
        rescale_probabilities(probabilities, *fit_rescaling(probabilities, labels, (1.0, 19.0))).mean(0).argmax(1)
    )
    assert np.mean([np.mean(predictions[labels == label] == label) for label in (0, 1)]) > 0.8  # the optimum is 0.84


def test_auc_counts_ties_as_half():
    assert compute_auc(np.array([0, 0, 1, 1], bool), np.array([0.1, 0.5, 0.5, 0.9])) == 0.875
