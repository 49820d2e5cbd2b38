import pytest

from helpers import SHORT_RUN, make_config_flags, read_result
from meshmae_jax import sweep
from meshmae_jax.config_loading import load_config
from meshmae_preprocess.errors import InputError


def test_sweep_has_a_row_for_each_setting_and_runs_equivalent_ones_once(dataset, tmp_path):
    flags = make_config_flags("pretrain", dataset, reorient=False, model__depth=1, **SHORT_RUN)
    table = sweep.run_sweep("pretrain", str(tmp_path), flags, ["seed=0,2", "model.position=centre"]).splitlines()
    assert table[0] == "| setting | test_loss | test_accuracy | cross_validation_accuracy |"
    loss, probe = read_result(tmp_path / "seed=2")["test_loss"], read_result(tmp_path / "seed=2-probe")
    assert (
        table[3] == f"| seed=2 | {loss:.4f} | {probe['test_accuracy']:.4f} | {probe['cross_validation_accuracy']:.4f} |"
    )
    assert table[4].split("|")[2:] == table[2].split("|")[2:] and not list(tmp_path.glob("model.*"))


@pytest.mark.parametrize(
    "text", ["8,8,8,16,4,4,4,8", "8,8,8,16;4,4,4,8", "[8,8,8,16],[4,4,4,8]", "'8,8,8,16','4,4,4,8'"]
)
def test_values_may_contain_commas(text):
    expected = ["model.channels=8,8,8,16+seed=1", "model.channels=4,4,4,8+seed=1"]
    assert sweep.expand_variation(f"model.channels={text}+seed=1") == expected


def test_incomplete_list_value_is_rejected():
    with pytest.raises(InputError, match=r"has 3 numbers, and each value of model\.channels has 4"):
        sweep.expand_variation("model.channels=8,8,8")


@pytest.mark.parametrize(
    ("config_name", "variations"), [("pretrain", sweep.MESHMAE_ABLATIONS), ("autoencode", sweep.SPIRAL_ABLATIONS)]
)
def test_ablations_are_valid_and_distinct_settings(config_name, variations):
    for variation in variations:
        settings = sweep.expand_variation(variation)
        flags = ([f"--config.{field}" for field in setting.split("+")] for setting in settings)
        assert len({load_config(config_name, overrides).to_json() for overrides in flags}) == len(settings)
