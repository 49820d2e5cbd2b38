import csv
import io
import unicodedata

import numpy as np
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from meshmae_preprocess.attributes.table import read_table
from meshmae_preprocess.attributes.table_numbers import parse_number
from meshmae_preprocess.errors import InputError

FILES = ("a.ply", "left/b.stl", "Zoë.obj")


@pytest.fixture
def read(tmp_path):
    def read_text(text, files=FILES, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "table.csv", files)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        "file,mass,genus\na.ply,1234.5,Cébus\nb.stl,,Ateles\nZoë.obj,-0.25,\n",
        "File;Mass;Genus\r\nA.PLY;1.234,5;Cébus\r\nleft\\b.stl;NA;Ateles\r\nZOË;-0,25;#N/A\r\n;;\r\n",
        "genus\tmass\tscan\rCébus\t1\xa0234,5\ta\rAteles\t-\tC:\\scans\\left\\b.stl\r\t-2,5E-1\tZoë.stl",
        'Skulls, 2024\n\nname, Mass (g), genus\n./a.ply,"1,234.5", Cébus \nb,n/a,Ateles\nZoë,-.25\nTotal,1234.25,\n',
        "sep=;\n;Size;\nid;mass;genus\n;g;\nc;3;Pan\na;1234,5;Cébus\nb;;Ateles\nZoë;-0,25;\n",
    ],
)
def test_read_table_gives_same_values_for_each_dialect(read, text):
    table = read(text)
    np.testing.assert_array_equal(table.get_numbers("mass"), [1234.5, np.nan, -0.25])
    assert table.get_texts("genus") == ["Cébus", "Ateles", ""]
    assert table.is_numeric("mass") and not table.is_numeric("genus")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_table_decodes_text(read, encoding):
    table = read("Datei;Größe;Art\r\na;1,5;Löwe\r\nb;2;Bär\r\n", encoding=encoding)
    assert table.columns == ("Datei", "Größe", "Art")
    assert table.get_texts("art") == ["Löwe", "Bär", ""]


def test_read_table_ignores_invisible_characters(read):
    rows = "".join(f"other{index},Pan\n" for index in range(50))
    assert read(f"file,genus\na\u200b,Pan\0\nb,Pan\n{rows}").get_texts("genus") == ["Pan", "Pan", ""]


def test_read_table_lists_unmatched_rows_and_files(read):
    table = read("Title\n\nspecimen,genus\ncow,Bos\na,Pan\n\nb,Homo\n", [*FILES[:2], "c.ply"])
    assert (table.key_column, table.columns) == ("specimen", ("specimen", "genus"))
    assert table.row_numbers.tolist() == [5, 7, 0]
    assert table.describe()[1:] == ["1 row without a mesh: row 4 ('cow')", "1 mesh without a row: c.ply"]


@pytest.mark.parametrize(
    ("keys", "files"),
    [
        (["7", "10.0", "0012"], ["007.ply", "010.ply", "12.ply"]),
        (["7", "07", "1.5"], ["7.ply", "07.ply", "1.5.ply"]),
        (["a.stl", "a.ply", "A.ply"], ["a.stl", "a.ply", "A.ply"]),
        (["x/a", "y\\a.ply", "a.ply"], ["x/a.ply", "y/a.ply", "a.ply"]),
        (["p1", "p2", "Zoë"], ["p1/scan.stl", "p2/scan.stl", unicodedata.normalize("NFD", "Zoë.ply")]),
    ],
)
def test_read_table_matches_keys(read, keys, files):
    table = read("part,value\n" + "".join(f"{key},{index}.25\n" for index, key in enumerate(keys)), files[::-1])
    assert table.get_numbers("value").tolist() == [2.25, 1.25, 0.25]


def test_read_table_does_not_match_file_of_another_directory(read):
    assert read("file,x\na.ply,1\nright/b.stl,2\n").unmatched_rows == ((3, "right/b.stl"),)


def test_read_table_distinguishes_row_counter_from_key(read):
    files, rows = ["1.ply", "2.ply", "3.ply"], "\n1,3,30\n2,1,10\n3,2,20\n"
    for header in (",bracket,mass", "no,file,mass"):
        assert read(header + rows, files).get_numbers("mass").tolist() == [10, 20, 30]
    with pytest.raises(InputError, match=r"in row 2, the columns 'id' \('3'\) and 'no' \('1'\) name different"):
        read("no,id,mass" + rows, files)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("file,mass\n", "no rows below its header"),
        ("file,mass\nx,1\n", "no column names the meshes, such as 'a.ply'; the last row is 'x, 1'"),
        ("a,1\nb,2\n", "no header above row 1"),
        ("file,mass\na,1\nA.ply,2\n", r"row 2 \('a'\) and row 3 \('A.ply'\) both name 'a.ply'"),
        ("file,mass\na,1\nb,2,5\n", r"row 3 \('b'\) has 3 cells, but the header in row 1 has 2"),
        ('file,mass\na,"1\nb,2\n', "row 2 has an unbalanced quotation mark"),
        ("file,weight\na,1\n", "has no column 'mass'; its columns are 'file', 'weight'"),
        ("file,mass,mass\na,1,2\n", r"'mass' is ambiguous; use one of 'mass \(column B\)', 'mass \(column C\)'"),
        ("file,mass\na,1\nb,ca. 2\n", "row 3 of column 'mass' has 'ca. 2', which is not a finite number"),
        ("file,mass\na,1e999\n", "not a finite number"),
        ("file,mass\na,10²\n", "not a finite number"),
        ("file;mass\na;1.234\nb;17\n", "row 2 of column 'mass' has '1.234', which can be 1.234 or 1234"),
        ('file,mass\na,"1,234"\nb,17\n', "which can be 1.234 or 1234"),
    ],
)
def test_read_table_names_cause_of_error(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text).get_numbers("mass")


def test_read_table_rejects_key_that_names_two_files(read):
    with pytest.raises(InputError, match=r"row 2 \('a'\) names 'x/a.ply', 'y/a.ply'"):
        read("file,mass\na,1\n", ["x/a.ply", "y/a.ply"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [("file,x\na,1.234\n", 1.234), ("file;x\na;1.234\nb;0.5\n", 1.234), ("file;x;y\na;1.234;0,5\nb;7;1\n", 1234)],
)
def test_get_numbers_takes_decimal_separator_from_other_cells(read, text, expected):
    assert read(text).get_numbers("x")[0] == expected


def test_get_texts_rejects_two_spellings_of_one_value(read):
    table = read("file,split,group\na,Train,12\nb,train,12.0\n")
    assert table.get_texts("split", ignore_case=True) == ["train", "train", ""]
    assert table.get_texts("group") == ["12", "12", ""]
    with pytest.raises(InputError, match="row 3 of column 'split' has 'train', but row 2 has 'Train'"):
        table.get_texts("split")


def test_find_columns_accepts_commas_case_and_spaces(read):
    table = read('file,"Length, mm",Max Stress,length\na,1,2,3\n')
    assert table.find_columns("length,mm, max_stress,length,") == ("Length, mm", "Max Stress", "length")
    assert table.has_column("LENGTH") and not table.has_column("width")


def test_read_table_reads_workbook(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "table.xlsx") as workbook:
        workbook.add_worksheet("Notes").write_row(0, 0, ["Scanner", 7])
        sheet = workbook.add_worksheet("Data")
        sheet.merge_range("B2:E2", "Specimens")
        for row_index, row in enumerate([["id", "mass", "ratio", "genus"], [7, 1.234, 1], [12, "2,5"]], 3):
            sheet.write_row(row_index, 1, row)
        sheet.write_formula("D6", "=1/0", value="#DIV/0!")
        sheet.merge_range("E5:E6", "Pan")
    table = read_table(tmp_path / "table.xlsx", ["012.ply", "007.ply"])
    assert table.row_numbers.tolist() == [6, 5] and "sheet 'Data'" in table.describe()[0]
    assert table.get_numbers("mass").tolist() == [2.5, 1.234]
    assert table.get_texts("genus") == ["Pan", "Pan"]
    with pytest.raises(InputError, match="row 6 of column 'ratio' has '#DIV/0!'"):
        table.get_numbers("ratio")
    (tmp_path / "table.xlsx").write_bytes((tmp_path / "table.xlsx").read_bytes()[:900])
    with pytest.raises(InputError, match="not a readable workbook"):
        read_table(tmp_path / "table.xlsx", FILES)


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_parse_number_inverts_formatting(number, separators):
    text = f"{number:,.2f}".translate(str.maketrans(",.", separators))
    assert parse_number(text) == {separators[1]: float(f"{number:.2f}")}


@given(
    st.lists(st.tuples(st.floats(-1e6, 1e6), st.text('xy,;"\t ', max_size=6)), min_size=3, max_size=3),
    st.sampled_from([",.", ";,", "\t,", "\t."]),
)
def test_read_table_inverts_csv_writer(tmp_path_factory, rows, separators):
    text = io.StringIO()
    cells = [(file, f"{x:.2f}".replace(".", separators[1]), f"x{y}x") for file, (x, y) in zip(FILES, rows, strict=True)]
    csv.writer(text, delimiter=separators[0]).writerows([("file", "mass", "note"), *cells])
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_table(path, FILES).get_numbers("mass").tolist() == [float(f"{x:.2f}") for x, _ in rows]
