import tracemalloc

import jax
import numpy as np
import pytest

from helpers import SMALL_MODEL
from meshmae_jax.architecture import Architecture
from meshmae_jax.data.inputs import make_example_keys
from meshmae_jax.data.packing import Layout, pack
from meshmae_jax.data.source import open_data_source
from meshmae_jax.spec import Spec
from meshmae_jax.tasks.segment import Segment


def make_task(classes):
    return Segment(Spec("segment", Architecture(**SMALL_MODEL), classes=classes), label_smoothing=0.1)


def test_loss_is_the_mean_over_labelled_faces(dataset):
    task = make_task((1, 2))
    example = open_data_source(str(dataset)).read(0, (*task.record_fields, "face_labels"))
    is_selected = np.random.default_rng(0).random(example["face_labels"].shape) < 0.3
    masks = np.ones_like(is_selected), is_selected, ~is_selected, np.zeros_like(is_selected)
    rows = [[example | {"id": 0, "face_labels": np.where(mask, example["face_labels"], -1)}] for mask in masks]
    batch, rng = pack(rows, Layout(4, 56, 1), task.spec, True), np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), task.get_param_shapes())
    losses = jax.jit(task.compute_losses)(params, batch, make_example_keys(jax.random.key(0), batch))
    for full, selected, complement, unlabelled in (np.ravel(values) for values in losses.values()):
        assert full == pytest.approx(is_selected.mean() * selected + (~is_selected).mean() * complement, rel=1e-4)
        assert selected != complement and unlabelled == 0


def test_metrics_skip_unlabelled_faces():
    probabilities = np.zeros((1, 64, 2), np.float32)
    probabilities[0, :2] = [[0.8, 0.2], [0.4, 0.6]]
    example = {
        "original_labels": np.array([5, 5, 7, -1, -1]),
        "original_slots": np.array([0, 1, 1, 0, 1]),
        "original_areas": np.array([0.1, 0.2, 0.2, 0.25, 0.25]),
        "as_stored": False,
        "index": 0,
    }

    class Shapes(list):
        run = staticmethod(lambda *_, **__: [([example], [probabilities])])
        sum_over_hosts = staticmethod(np.asarray)
        gather_from_hosts = staticmethod(lambda value: [value])
        subsample = compute_pca = read = read_targets = NotImplemented

    metrics = make_task((5, 7)).evaluate({}, Shapes([example]), 0)
    assert metrics.baseline_values["baseline_accuracy"] == pytest.approx(2 / 3)
    assert metrics.confusion.tolist() == [[1, 1], [0, 1]]
    expected = {"accuracy": 2 / 3, "accuracy_without_voting": 2 / 3, "mean_class_accuracy": 0.75, "mean_iou": 0.5}
    assert metrics.values == pytest.approx(
        expected | {"accuracy_by_area": 0.6, "auc": 0.75, "loss": -np.log([0.8, 0.4, 0.6]).mean()}
    )


def test_prediction_averages_variants_without_a_faces_by_classes_array():
    rng, face_count, classes = np.random.default_rng(0), 60_000, tuple(range(0, 1000, 2))
    outputs = [rng.random((4, 64, 500), np.float32) for _ in range(2)]
    variants = [{"original_slots": rng.integers(256, size=face_count)} for _ in outputs]
    tracemalloc.start()
    prediction = make_task(classes).predict(variants, outputs)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.1 * face_count * 500 * 4
    last_rows = sum(
        output.reshape(256, 500)[variant["original_slots"][-900:]]
        for variant, output in zip(variants, outputs, strict=True)
    )
    assert np.array_equal(prediction.values[-900:], 2 * last_rows.argmax(axis=1))
    np.testing.assert_allclose(prediction.confidence[-900:], last_rows.max(axis=1) / 2)
