import dataclasses

from meshmae_preprocess.dataset.keys import compute_geometry_key
from meshmae_preprocess.procedural import make_box
from meshmae_preprocess.settings import Settings


@dataclasses.dataclass(frozen=True)
class ExtendedSettings(Settings):
    new_setting: int = 7


def test_geometry_key_ignores_new_setting_at_its_default():
    mesh = make_box((0, 0, 0), (1, 2, 3))
    expected = compute_geometry_key(mesh, Settings(seed=1))
    assert compute_geometry_key(mesh, ExtendedSettings(seed=1)) == expected
    assert compute_geometry_key(mesh, ExtendedSettings(seed=1, new_setting=8)) != expected
