import types

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import SMALL_MODEL
from meshmae_jax.architecture import Architecture
from meshmae_jax.data.sampler import NO_RECORD, PackedBatchSampler
from meshmae_jax.data.source import DataSource, open_data_source
from meshmae_jax.spec import Spec
from meshmae_preprocess.geometry.mesh import Attribute, Kind, Level

SPEC = Spec("pretrain", Architecture(**SMALL_MODEL))
VARIANTS = 3


def make_sampler(sizes, batch_size, row_multiple=1):
    source = DataSource.__new__(DataSource)  # sampling reads no files
    source.shapes = types.SimpleNamespace(sizes=np.array(sizes), starts=VARIANTS * np.arange(len(sizes) + 1))
    return PackedBatchSampler(source, np.arange(len(sizes)), SPEC, batch_size, 0, row_multiple)


@settings(max_examples=40)
@given(st.lists(st.integers(48, 128), min_size=1, max_size=90), st.integers(1, 40), st.sampled_from([1, 4]))
def test_epoch_has_each_shape_once_and_every_batch_fits(half_sizes, batch_size, row_multiple):
    sizes = 2 * np.array(half_sizes)
    sampler = make_sampler(sizes, batch_size, row_multiple)
    second_epoch = range(sampler.steps_per_epoch, 2 * sampler.steps_per_epoch)
    records = np.array([sampler.get_records(step) for step in second_epoch])
    assert sorted(records[records != NO_RECORD] // VARIANTS) == list(range(len(sizes)))
    mesh_counts = (records != NO_RECORD).sum(axis=1)
    assert mesh_counts.min() >= max(1, mesh_counts.max() - 1) and mesh_counts.max() <= batch_size
    assert sampler.layout.rows % row_multiple == 0
    patch_counts = np.where(records == NO_RECORD, 0, sizes[records // VARIANTS])
    for buckets in sampler.buckets_of_row:
        assert patch_counts[:, buckets].sum(axis=1).max() <= sampler.layout.length
    assert (make_sampler(sizes, batch_size, row_multiple=2).get_records(5) == sampler.get_records(5)).all()


def test_rows_are_90_percent_full():
    sizes = 2 * np.random.default_rng(0).integers(48, 129, 5000)
    for batch_size, device_count in ((32, 1), (256, 8), (2048, 256)):
        sampler = make_sampler(np.resize(sizes, 20 * batch_size), batch_size, device_count)
        assert sampler.sizes.sum() / (sampler.steps_per_epoch * sampler.layout.rows * sampler.layout.length) > 0.9


def test_epochs_differ_in_order_and_variants():
    sampler = make_sampler([96] * 64, 8)
    first, second = (np.concatenate([*map(sampler.get_records, steps)]) for steps in (range(8), range(8, 16)))
    assert (first // VARIANTS != second // VARIANTS).mean() > 0.8
    assert 0.4 < np.isin(first, second, invert=True).mean() < 0.9


def test_batch_has_each_shapes_own_target_also_on_a_host_with_empty_rows(dataset):
    source = open_data_source(str(dataset))
    targets = Attribute(Level.MESH, Kind.NUMBER, np.arange(32.0)[:, None] * [1, -1])
    sampler = PackedBatchSampler(source, np.array([3, 20]), SPEC, 2, 0, row_multiple=4, targets=targets)
    batches = [sampler.read_batch(0, [row]) for row in range(4)]
    assert sorted(batch.targets[0, 0].tolist() for batch in batches) == [[0, 0], [0, 0], [3, -3], [20, -20]]
