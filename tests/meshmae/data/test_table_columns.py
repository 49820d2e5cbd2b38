import numpy as np
import pytest

from meshmae_jax.data.source import open_data_source
from meshmae_jax.data.table_columns import ColumnRequest, join_columns
from meshmae_preprocess.errors import InputError
from meshmae_preprocess.geometry.mesh import Kind


@pytest.fixture
def join(dataset, tmp_path):
    source = open_data_source(str(dataset))

    def join_table(columns, kind=None, **fields):
        cells = zip(source.shapes.files, *(np.resize(values, 32) for values in columns.values()), strict=True)
        (tmp_path / "table.tsv").write_text("\n".join("\t".join(map(str, row)) for row in [("file", *columns), *cells]))
        return join_columns(source, ColumnRequest(str(tmp_path / "table.tsv"), **fields), kind).source

    return join_table


def test_columns_replace_classes_and_splits(join):
    source = join({"kind": ["b", "a", "", "a"], "set": ["Train", "TEST", "val", ""]}, target="kind", split="set")
    assert source.class_names == ("a", "b") and source.shapes.labels[:4].tolist() == [1, 0, -1, 0]
    assert source.shapes.splits[:4].tolist() == ["train", "test", "validation", ""]
    assert join({"set": ["", "test"]}, split="set").shapes.splits[:2].tolist() == ["train", "test"]


def test_cells_decide_between_classes_and_numbers_unless_the_task_does(join):
    columns = {"grade": [1, 2, 3], "mass": [1, 2.5]}
    assert join(columns, target="grade").class_names == ("1", "2", "3")
    assert join(columns, target="mass").targets.values[:2, 0].tolist() == [1, 2.5]
    assert join(columns, Kind.NUMBER, target="grade").targets.names == ("grade",)


@pytest.mark.parametrize(
    ("columns", "kind", "fields", "message"),
    [
        ({"mass": [1]}, Kind.NUMBER, {"target": "weight"}, "has no column 'weight'; its columns are 'file', 'mass'"),
        ({"mass": [1, 2, "heavy"]}, Kind.NUMBER, {"target": "mass"}, "row 4 of column 'mass' has 'heavy'"),
        ({"mass": np.arange(32) / 4}, Kind.CATEGORY, {"target": "mass"}, "32 distinct numbers; use regress"),
        ({"mass": [1, 2]}, Kind.NUMBER, {"target": "mass", "inputs": "MASS"}, "would receive its target"),
        ({"set": ["train", "tset"]}, None, {"split": "set"}, "row 3 of column 'set' has 'tset'"),
        (
            {"set": ["train", "train", "test"], "donor": ["a", "b"]},
            None,
            {"split": "set", "group": "donor"},
            "group 'a' of column 'donor' spans two splits: row 2 is in train and row 4 is in test",
        ),
    ],
)
def test_bad_cells_are_named(join, columns, kind, fields, message):
    with pytest.raises(InputError, match=message):
        join(columns, kind, **fields)
