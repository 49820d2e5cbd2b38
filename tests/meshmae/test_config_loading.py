import pytest

from meshmae_jax.config_loading import load_config


@pytest.mark.parametrize(
    ("arguments", "field", "expected"),
    [
        (["--config.epochs=3"], "epochs", 3),
        (["--config.epochs", "3"], "epochs", 3),
        (["--config.profile"], "profile", True),
        (["--config.data.test=false"], "data.test", False),
        (["--config.model.gate=0"], "model.gate", False),
        (["--config.data.dir=2024"], "data.dir", "2024"),
        (["--config.data.dir=a,b [1]"], "data.dir", "a,b [1]"),
        (["--config.model.channels=8,8,8,16"], "model.channels", "8,8,8,16"),
        (["--config.model.rank=2"], "model.rank", 2.0),
        (["--config.seed=1", "--config.seed=2"], "seed", 2),
    ],
)
def test_override_takes_the_fields_type(arguments, field, expected):
    value = load_config("autoencode", arguments)[field]
    assert value == expected and type(value) is type(expected)


def test_config_is_locked():
    with pytest.raises(AttributeError, match="locked"):
        load_config("pretrain").epocs = 3
