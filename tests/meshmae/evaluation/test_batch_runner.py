import dataclasses

import numpy as np
import pytest

from meshmae_jax.evaluation.batch_runner import MAX_SMALL_JOB_VARIANTS, make_batch_runner
from meshmae_preprocess.settings import Settings
from model_helpers import make_small_spec


def make_example(patch_count, value):
    vertices = np.full((patch_count, 45, 3), value, np.float32)
    return {"vertices": vertices, "vertex_ids": np.zeros((patch_count, 45), np.int32), "as_stored": False}


@pytest.mark.parametrize(
    ("sizes", "are_sizes_known", "max_patches", "expected_lengths"),
    [
        ([96, 96, 40], True, 256, [96]),
        ([96, 128, 96, 40], True, 256, [256]),
        ([96, 128, 96, 40], False, 256, [96, 256]),
        ([96, 300], True, 256, [256, 512]),
        ([128] + [96] * MAX_SMALL_JOB_VARIANTS, True, 256, [96, 256]),
        ([96, 128], True, 128, [128]),
        ([96, 128, 200], False, 128, [96, 128, 256]),
    ],
)
def test_each_mesh_gets_its_outputs_from_the_fewest_layouts(sizes, are_sizes_known, max_patches, expected_lengths):
    traced_lengths = []

    def get_first_coordinates(params, batch):
        traced_lengths.append(batch.vertices.shape[1])
        return batch.vertices[:, :, 0, 0]

    known_sizes = np.array(sizes) if are_sizes_known else None
    spec = dataclasses.replace(make_small_spec(), preprocessing=Settings(max_patches=max_patches))
    runner = make_batch_runner(get_first_coordinates, {}, spec, per_patch=True, sizes=known_sizes)
    results = runner((index, [make_example(size, index)]) for index, size in enumerate(sizes))
    assert [output.tolist() for _, _, [output] in results] == [[index] * size for index, size in enumerate(sizes)]
    assert sorted(traced_lengths) == expected_lengths
