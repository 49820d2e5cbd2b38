import importlib
import sys

import pytest

from meshmae_preprocess.geometry import kernels

IMPORTS = "from meshmae_preprocess.geometry.kernels import inline_kernel, kernel\n"
SOURCES = {
    "sample_constants": "OFFSET = 10\n",
    "sample_leaf": "@inline_kernel\ndef get_factor():\n    return 2\n",
    "sample_middle": "import sample_leaf\n@inline_kernel\ndef multiply(x):\n    return sample_leaf.get_factor() * x\n",
    "sample_unrelated": "@inline_kernel\ndef get_zero():\n    return 0\n",
    "sample_root": (
        "from sample_constants import OFFSET\nfrom sample_middle import multiply\n"
        "@kernel\ndef evaluate(x):\n    return multiply(x) + OFFSET\n"
    ),
}


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Writes the sample modules, and returns a function that imports their kernel as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(IMPORTS + source)

    def import_again():
        kernels._compute_module_digest.cache_clear()
        for name in SOURCES:
            sys.modules.pop(name, None)
        return [importlib.import_module(name) for name in SOURCES][-1].evaluate

    return import_again


@pytest.mark.parametrize(
    ("module_name", "old_text", "new_text", "expected", "cache_hit_count"),
    [
        ("sample_leaf", "return 2", "return 3", 25, 0),
        ("sample_constants", "= 10", "= 11", 21, 0),
        ("sample_unrelated", "return 0", "return 1", 20, 1),
    ],
)
def test_kernel_cache_is_invalidated_only_by_its_dependencies(
    import_kernel, tmp_path, module_name, old_text, new_text, expected, cache_hit_count
):
    assert import_kernel()(5) == 20
    (tmp_path / f"{module_name}.py").write_text(IMPORTS + SOURCES[module_name].replace(old_text, new_text))
    evaluate = import_kernel()
    assert evaluate(5) == expected
    assert evaluate.stats.cache_hits.total() == cache_hit_count


def test_kernel_needs_compilation_until_its_first_call(import_kernel):
    evaluate = import_kernel()
    assert kernels.needs_compilation(evaluate)
    evaluate(5)
    assert not kernels.needs_compilation(import_kernel())
