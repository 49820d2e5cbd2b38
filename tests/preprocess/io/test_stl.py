import struct

import pytest

from meshmae_preprocess.errors import InputError

FACET = "facet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 1 0 0\nvertex 0 1 0\nendloop\nendfacet\n"
BINARY_FACET = struct.pack("<12fH", 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 7)


@pytest.mark.parametrize("separator", ["\n", " "])
@pytest.mark.parametrize("end", ["end", "end "])
def test_stl_reads_solids_as_groups(read_data, separator, end):
    text = f"solid vertex cap #1\n{FACET}endsolid vertex cap #1\nsolid base\n{2 * FACET}endsolid\n"
    groups = read_data(".stl", text.replace("\n", separator).replace("end", end)).attributes["groups"]
    assert groups.names == ("vertex cap #1", "base") and groups.values.tolist() == [0, 1, 1]


@pytest.mark.parametrize("count", [0, 2, 2**32 - 1])
def test_stl_infers_unknown_count_from_length(read_data, count):
    file = read_data(".stl", bytes(80) + struct.pack("<I", count) + 2 * BINARY_FACET)
    assert file.attributes["attribute"].values.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bytes(80) + struct.pack("<I", 40_000_000), "truncated"),
        (bytes(84) + BINARY_FACET + BINARY_FACET[:20], "truncated"),
        (bytes(80) + struct.pack("<I", 1) + 2 * BINARY_FACET, "wrong counts"),
        (f"solid a\n{FACET}endsolid\nsolid b\n{FACET}", "truncated"),
        (f"solid\n{FACET.replace('endloop', 'vertex 1 1 1')}endsolid\n", "three vertices"),
        (f"solid\n{FACET.replace('vertex 1', 'vertex 1 000')}endsolid\n", "more than three numbers"),
    ],
)
def test_stl_rejects_invalid_file(read_data, data, cause):
    with pytest.raises(InputError, match=cause):
        read_data(".stl", data)
