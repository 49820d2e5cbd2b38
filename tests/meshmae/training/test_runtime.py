import types

import jax
import pytest

from meshmae_jax.architecture import Architecture
from meshmae_jax.training import runtime


@pytest.mark.parametrize(
    ("dtype", "model", "expected"),
    [
        ("bfloat16", Architecture(locality=0.0), "cudnn"),
        ("bfloat16", Architecture(), "cudnn"),
        ("bfloat16", Architecture(falloff="linear"), "xla"),
        ("bfloat16", Architecture(window=96), "xla"),
        ("bfloat16", Architecture(locality=0.0, heads=64), "xla"),
        ("float32", Architecture(locality=0.0), "xla"),
    ],
)
def test_choose_compute_selects_cudnn_only_where_it_applies(monkeypatch, dtype, model, expected):
    monkeypatch.setattr(runtime, "_is_ampere_or_later", lambda: True)
    assert runtime.choose_compute(dtype, "auto", False, model).attention == expected


@pytest.mark.parametrize(
    ("device_kind", "expected"),
    [
        ("TPU v5e", 4 * 197e12),
        ("TPU v5p", 4 * 459e12),
        ("NVIDIA H200 NVL", 4 * 835e12),
        ("TPU v4 lite", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_get_peak_flops_matches_exact_device_kind(monkeypatch, device_kind, expected):
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(device_kind=device_kind)])
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert runtime.get_peak_flops() == expected
