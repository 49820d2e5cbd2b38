"""Makes probabilities and intervals match the errors on meshes that the model has not trained on."""

from collections.abc import Sequence

import numpy as np
import scipy
from jaxtyping import Float, Int

from meshmae_jax.tasks.metrics import MIN_PROBABILITY

INTERVAL_COVERAGE = 0.9
TEMPERATURES = np.geomspace(0.01, 100, 129)
FACE_TEMPERATURES = (2 ** np.arange(-1, 4.1, 0.25)).tolist()
BIAS_ITERATIONS, BIAS_PRIOR = 4, 0.1


def fit_temperature(logits: Float[np.ndarray, "shapes classes"], labels: Int[np.ndarray, " shapes"]) -> float:
    """Returns the temperature that gives `labels` the highest likelihood.

    As in Platt scaling, the labels are smoothed by 1 / (shapes + 2), so that a few correct ones never give certainty.
    """
    smoothing, class_count = 1 / (len(labels) + 2), logits.shape[1]
    targets = np.where(labels[:, None] == np.arange(class_count), 1 - smoothing, smoothing / (class_count - 1))
    likelihoods = [np.vdot(targets, scipy.special.log_softmax(logits / value, axis=1)) for value in TEMPERATURES]
    return float(TEMPERATURES[np.argmax(likelihoods)])


def rescale_probabilities(
    probabilities: Float[np.ndarray, "*faces classes"], temperature: float, biases: Sequence[float]
) -> Float[np.ndarray, "*faces classes"]:
    """Divides the logits behind `probabilities` by `temperature`, and adds any `biases`."""
    if temperature == 1 and not biases:
        return probabilities
    scaled = probabilities ** np.float32(1 / temperature) * np.exp(np.array(biases or 0, np.float32))
    return scaled / scaled.sum(axis=-1, keepdims=True)


def fit_rescaling(
    probabilities: Float[np.ndarray, "variants faces classes"],
    labels: Int[np.ndarray, " faces"],
    class_weights: Sequence[float],
) -> tuple[float, tuple[float, ...]]:
    """Returns the temperature and biases under which the variants' mean gives `labels` the highest weighted likelihood.

    Only weighted classes get biases. A network memorizes the few examples of a rare class, and then predicts it too
    seldom on new meshes, whatever its weight in the loss.
    """
    class_count, biases = probabilities.shape[-1], tuple(0.0 for _ in class_weights)
    weights = np.array(class_weights or [1.0] * class_count)[labels]
    prior_count = BIAS_PRIOR * weights.sum() / class_count  # for a class that these faces lack

    def compute_votes(temperature: float) -> Float[np.ndarray, "faces classes"]:
        return rescale_probabilities(probabilities, temperature, biases).mean(axis=0)

    def compute_loss(temperature: float) -> float:
        return -weights @ np.log(compute_votes(temperature)[np.arange(len(labels)), labels] + MIN_PROBABILITY)

    for _ in range(BIAS_ITERATIONS if class_weights else 0):
        predicted_counts = weights @ compute_votes(min(FACE_TEMPERATURES, key=compute_loss))
        ratios = (np.bincount(labels, weights, class_count) + prior_count) / (predicted_counts + prior_count)
        biases = tuple((biases + np.log(ratios)).tolist())
    return min(FACE_TEMPERATURES, key=compute_loss), biases


def compute_half_widths(residuals: Float[np.ndarray, "shapes targets"]) -> Float[np.ndarray, " targets"]:
    """Returns the conformal bound that a new absolute residual stays under with probability INTERVAL_COVERAGE."""
    half_widths = []
    for column in np.abs(residuals.T):
        errors = np.sort(column[np.isfinite(column)])
        rank = int(np.ceil(INTERVAL_COVERAGE * (len(errors) + 1)))
        if rank <= len(errors):
            half_widths.append(errors[rank - 1])
        else:  # under nine residuals bound nothing, unless they are taken to be Gaussian
            quantile = scipy.special.stdtrit(len(errors), (1 + INTERVAL_COVERAGE) / 2)
            half_widths.append(quantile * np.sqrt(np.square(errors).sum() / max(len(errors), 1)))
    return np.array(half_widths)
