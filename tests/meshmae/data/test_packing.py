import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmae_jax.architecture import Architecture
from meshmae_jax.data.packing import Layout, choose_layout, pack
from meshmae_jax.spec import Spec
from meshmae_jax.types import NO_LABEL, PADDING
from meshmae_preprocess.errors import InputError

SPEC = Spec("segment", Architecture(), classes=(2, 5))


def make_example(patch_count, example_id=0, **fields):
    vertex_ids = np.arange(45 * patch_count).reshape(patch_count, 45)
    return {"vertices": np.ones((patch_count, 45, 3)), "vertex_ids": vertex_ids, "id": example_id, **fields}


def test_pack_places_meshes_consecutively_with_distinct_vertex_ids():
    batch = pack([[make_example(2, 7, label=1), make_example(1, 8)]], Layout(rows=2, length=4, slots=3), SPEC)
    assert batch.segments.tolist() == [[0, 0, 1, PADDING], [PADDING] * 4]
    assert batch.patch_index[0].tolist() == [0, 1, 0, PADDING]
    assert batch.example_ids[0].tolist() == [7, 8, PADDING] and batch.labels[0].tolist() == [1, NO_LABEL, NO_LABEL]
    assert len(np.unique(batch.vertex_ids[0])) == 3 * 45 + 1
    assert batch.face_labels is None and batch.targets is None


def test_pack_gives_no_label_to_padding_and_values_outside_classes():
    example = make_example(1, face_labels=np.resize([-1, 2, 3, 5, 9], (1, 64)))
    [face_labels] = pack([[example]], Layout(1, 2, 1), SPEC, with_face_labels=True).face_labels
    assert face_labels[0, :5].tolist() == [NO_LABEL, 0, NO_LABEL, 1, NO_LABEL]
    assert (face_labels[1] == NO_LABEL).all()


def test_pack_fills_targets_and_leaves_empty_segments_zero():
    batch = pack([[make_example(1, target=[1.5, -2])]], Layout(1, 2, 2), SPEC, target_width=2)
    assert batch.targets.tolist() == [[[1.5, -2], [0, 0]]]


@pytest.mark.parametrize("layout", [Layout(0, 4, 2), Layout(1, 3, 2), Layout(1, 4, 1)])
def test_pack_rejects_layout_that_is_too_small(layout):
    with pytest.raises(InputError, match=r"need at least Layout\(rows=1, length=4, slots=2\)"):
        pack([[make_example(2), make_example(2)]], layout, SPEC)


@given(st.lists(st.integers(4, 256), min_size=1, max_size=40), st.sampled_from([1, 2, 8]))
def test_choose_layout_has_capacity_for_each_row(sizes, row_multiple):
    layout, row_indices = choose_layout(np.array(sizes), row_multiple)
    assert layout.rows % row_multiple == 0 and layout.length % 8 == 0 and row_indices.max() < layout.rows
    assert np.bincount(row_indices, sizes).max() <= layout.length and np.bincount(row_indices).max() <= layout.slots


def test_choose_layout_needs_little_padding():
    sizes = 2 * np.random.default_rng(0).integers(48, 129, 64)
    layout, _ = choose_layout(sizes, 4)
    assert sizes.sum() / (layout.rows * layout.length) > 0.95
