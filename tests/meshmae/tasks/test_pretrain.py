import numpy as np
import pytest
from etils import epath

import meshmae_jax
from helpers import read_metric, train
from meshmae_jax.data.pair_sampler import PairSampler
from meshmae_jax.data.source import open_data_source
from meshmae_jax.data.teacher_targets import MAX_COORDINATE, read_teacher_targets
from meshmae_jax.inference.datasets import embed_dataset
from meshmae_jax.inference.teacher import compute_teacher_targets
from meshmae_preprocess.errors import InputError
from model_helpers import make_small_spec


def encode_pixels(images):
    """Stands in for DINOv2: a token is its cell's pixels, and the class token is the downsampled image."""
    cells = images[..., 0].reshape(len(images), 8, 14, 8, 14).transpose(0, 1, 3, 2, 4).reshape(len(images), 64, -1)
    return np.concatenate([images[:, ::8, ::8, 0].reshape(len(images), 1, -1), cells], axis=1)


@pytest.fixture(scope="module")
def teacher_file(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("teacher") / "teacher.npz"
    path.write_bytes(compute_teacher_targets(open_data_source(str(dataset)), encode_pixels, "z").encode())
    return path


def test_pair_sampler_appends_the_other_variant_of_each_shape(dataset):
    source = open_data_source(str(dataset))
    record_by_vertices = {
        source.read(record, ["vertices"])["vertices"].astype(np.float32).tobytes(): record for record in range(64)
    }
    sampler = PairSampler(source, np.arange(29), make_small_spec(), 8, 0, 1)
    batch, slots, pair_count = sampler.read_batch(1, range(sampler.rows)), sampler.layout.slots, 0
    for row, segment in np.argwhere(batch.example_ids[:, :slots] >= 0):
        masks = [batch.segments[row] == index for index in (segment, segment + slots)]
        first, second = (record_by_vertices[batch.vertices[row, mask].tobytes()] for mask in masks)
        assert first // 2 == second // 2 and first != second
        assert not np.intersect1d(*(batch.vertex_ids[row, mask] for mask in masks)).size
        pair_count += 1
    assert pair_count >= 7 and len(np.unique(batch.example_ids[batch.example_ids >= 0])) == 2 * pair_count


def test_teacher_targets_belong_to_their_shapes(dataset, teacher_file):
    source, targets = open_data_source(str(dataset)), read_teacher_targets(epath.Path(teacher_file))
    for shape in (0, 13, 31):
        vertices = source.read(source.get_records(shape)[1], ["vertices"])["vertices"].reshape(-1, 3)
        distances = np.linalg.norm(targets.points[shape, :, None] / MAX_COORDINATE - vertices, axis=-1).min(axis=1)
        assert np.median(distances) < 0.03
    vectors = targets.shape_features / np.linalg.norm(targets.shape_features, axis=1, keepdims=True)
    neighbors = (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(axis=1)
    assert np.mean(source.shapes.labels[neighbors] == source.shapes.labels) > 0.6  # chance is 0.1


def test_pretraining_reduces_every_embedding_loss_and_decorrelates_embeddings(dataset, teacher_file, tmp_path):
    fields = {"loss.agreement_weight": 0.5, "loss.teacher": teacher_file, "model.pooling": "mean", "mask_ratio": 0.5}
    train(
        "pretrain",
        dataset,
        tmp_path,
        epochs=25,
        optimizer__name="adamw",
        reorient=False,
        data__test=False,
        whiten=True,
        **fields,
    )
    for name in ("agreement", "shape_teacher", "patch_teacher"):
        losses = read_metric(tmp_path, name)
        assert np.mean(losses[-6:]) < 0.9 * np.mean(losses[:3]), name

    model, source = meshmae_jax.load(tmp_path), open_data_source(str(dataset))
    is_training = source.shapes.splits == "train"
    embeddings = embed_dataset(model, source)[is_training]
    covariance = embeddings.T @ embeddings / len(embeddings)
    np.testing.assert_allclose(embeddings.mean(axis=0), 0, atol=1e-3)
    np.testing.assert_allclose(covariance, np.diag(np.sort(covariance.diagonal())[::-1]), atol=1e-3)
    plain_embeddings = embed_dataset(model.truncate_encoder(model.spec.model.depth), source)
    assert np.abs(plain_embeddings[is_training].mean(axis=0)).max() > 0.05


def test_pretraining_rejects_targets_of_other_data(dataset, teacher_file, tmp_path):
    targets = read_teacher_targets(epath.Path(teacher_file))
    (tmp_path / "other.npz").write_bytes(targets._replace(files=targets.files + "x").encode())
    (tmp_path / "text.npz").write_text("no archive")
    for name, message in [("other.npz", "lacks 24 training meshes"), ("text.npz", "is not a file from")]:
        with pytest.raises(InputError, match=message):
            train("pretrain", dataset, tmp_path / "run", loss__teacher=tmp_path / name)
    assert not (tmp_path / "run").exists()
