import numpy as np

from meshmae_jax.evaluation.linear_probe import PENALTIES, solve_ridge


def test_ridge_matches_least_squares_on_standardized_inputs():
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(3, [1, 10, 0.1, 5], size=(40, 4)), rng.normal(size=(40, 3))
    rows = np.column_stack([inputs, np.ones(40)])
    standardized = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)
    for penalty, weights in zip(PENALTIES, solve_ridge(rows.T @ rows, rows.T @ targets), strict=True):
        kernel = np.linalg.solve(standardized.T @ standardized + 40 * penalty * np.eye(4), standardized.T @ targets)
        np.testing.assert_allclose(rows @ weights, standardized @ kernel + targets.mean(axis=0), atol=1e-8)
