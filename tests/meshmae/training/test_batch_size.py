import pytest

from meshmae_jax.training.batch_size import Hardware, choose_batch_size, scale_learning_rate

BASE_CHANNELS, GIBIBYTE = 768 * 12, 2**30


@pytest.mark.parametrize(
    ("shape_count", "mean_patches", "hardware", "expected"),
    [
        pytest.param(10**6, 122, Hardware(1, 0), 32, id="CPU"),
        pytest.param(10**6, 122, Hardware(1, 60 * GIBIBYTE), 256, id="H100"),
        pytest.param(10**6, 122, Hardware(1, 9 * GIBIBYTE), 64, id="small GPU"),
        pytest.param(600, 122, Hardware(8, 60 * GIBIBYTE), 64, id="small dataset"),
        pytest.param(5, 122, Hardware(8, 60 * GIBIBYTE), 32, id="five meshes"),
        pytest.param(10**6, 122, Hardware(64, 30 * GIBIBYTE), 4096, id="pod"),
        pytest.param(10**6, 122, Hardware(2048, 30 * GIBIBYTE), 16_384, id="large pod"),
        pytest.param(10**6, 2048, Hardware(1, 0), 4, id="large meshes"),
    ],
)
def test_batch_size_follows_devices_memory_and_dataset(shape_count, mean_patches, hardware, expected):
    assert choose_batch_size(32, shape_count, mean_patches, BASE_CHANNELS, hardware) == expected


def test_learning_rate_rises_with_square_root_of_batch_size_up_to_a_limit():
    assert [scale_learning_rate(1.0, batch_size, 32) for batch_size in (8, 32, 128, 4096)] == [1, 1, 2, 3]
