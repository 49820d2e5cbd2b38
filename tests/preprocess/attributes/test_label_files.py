import contextlib
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmae_preprocess.attributes.label_columns import NotLabelsError, rank_label_name
from meshmae_preprocess.attributes.label_files import parse_label_array, parse_label_json
from meshmae_preprocess.attributes.label_text import parse_label_text
from meshmae_preprocess.errors import InputError

LABELS = [3, 3, 11, 0, -7, 3, 11, 11, 0, 3, 0, 3]
NAMES = ["leg", "leg", "side wall", "café", "leg", "café"]


def get_values(label_file, name=None):
    """Returns a column as numbers or names, with None for invalid values."""
    column = label_file.columns[label_file.default if name is None else name]
    values = [column.names[value] for value in column.values] if column.names else column.values.tolist()
    return [value if is_valid else None for value, is_valid in zip(values, column.valid, strict=True)]


def format_rows(row_format, values=LABELS, header=""):
    return header + "".join(row_format.format(index=index, value=value) + "\n" for index, value in enumerate(values))


def encode_array(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + format_rows("{value}\r"),
        format_rows("{value}").replace("\n", "\r"),
        format_rows("{value:e}"),
        format_rows('"{value}"', header="# parts\n"),
        format_rows("{value},", header="label,\n"),
        format_rows("{value}  # a comment", header="Exported labels\n\nlabel\n"),
        " ".join(map(str, LABELS)),
        "label\n" + ",".join(map(str, LABELS)),
        format_rows("{index},{value}"),
        format_rows("{index},{value}", header=",0\n"),
        format_rows("{index}.0;{value}", header="face_id;region\n"),
        format_rows("{value}\t{index}\tchecked", header="Label\tFace\tremark\n"),
        format_rows("0.5 1.{index} -2.25 {value}"),
    ],
)
def test_parse_label_text_reads_numbers(text):
    assert get_values(parse_label_text(text.encode())) == LABELS


@pytest.mark.parametrize(
    "text",
    [
        format_rows("{value}", NAMES),
        format_rows("{value}", NAMES, header="part\n"),
        format_rows('{index},"{value}",ok', NAMES, header="face,part,remark\n"),
    ],
)
def test_parse_label_text_reads_names(text):
    assert get_values(parse_label_text(text.encode())) == NAMES


def test_parse_label_text_marks_missing_values():
    assert get_values(parse_label_text(b'1\nNaN\n2\n""\n#N/A\n2\n2\n')) == [1, None, 2, None, None, 2, 2]


def test_parse_label_text_reads_face_lists():
    label_file = parse_label_text(b"leg\n1 4\n5\nunused\n\nseat back\n2 3\n")
    assert get_values(label_file) == ["leg", "leg", "leg", "seat back", "seat back"]
    assert label_file.columns[""].indices.tolist() == [1, 4, 5, 2, 3]


def test_parse_label_text_selects_no_column_without_evidence():
    label_file = parse_label_text(format_rows("{value},7", header="tooth,scanner\n").encode())
    assert label_file.default is None
    assert get_values(label_file, "tooth") == LABELS


@pytest.mark.parametrize(
    ("parse", "data"),
    [
        (parse_label_text, b""),
        (parse_label_text, b"0.5 1.25 3.5\n0.1 0.2 0.3\n"),
        (parse_label_text, b"0.5\n0.25\n0\n"),
        (parse_label_array, encode_array(np.zeros((9, 3), int))),
        (parse_label_array, encode_array(np.linspace(0.1, 0.9, 9))),
        (parse_label_json, b'{"label": 3, "points": [[0, 1, 2], [3, 4, 5]]}'),
        (parse_label_json, b"{not json"),
    ],
)
def test_parsers_recognize_other_data(parse, data):
    with pytest.raises(NotLabelsError):
        parse(data)


@pytest.mark.parametrize(
    ("parse", "data", "cause"),
    [
        (parse_label_text, b"1\n2\n0.5\n1\n", "value 3 is 0.5"),
        (parse_label_text, b"1\n2\n1\n1x\n1\n", "value 4 is '1x'"),
        (parse_label_text, b"face,label\n0,about 3\n1,2\n2,2\n3,2\n", "value 1 is 'about 3'"),
        (parse_label_text, b"face,label\n0,1\n1,2\n2,2\nTotal,5\n", "the column face"),
        (parse_label_text, b"1\n9007199254740993\n", "2\\*\\*53"),
        (parse_label_text, "1\n2\n".encode("utf-16"), "UTF-8"),
        (parse_label_array, pickle.dumps(LABELS), "not a NumPy array"),
        (parse_label_array, encode_array(np.array([1, None], object)), "not a NumPy array"),
        (parse_label_array, encode_array(np.arange(9))[:-1], "not a NumPy array"),
        (parse_label_json, b'{"jaw": "upper", "labels": [0, 11', "invalid JSON"),
    ],
)
def test_parsers_reject_malformed_labels(parse, data, cause):
    with pytest.raises(InputError, match=cause) as error:
        parse(data)
    assert not isinstance(error.value, NotLabelsError)


@pytest.mark.parametrize("name", ["Label", "scalar_label", "face_labels", "segment_id", "scalar_Classification"])
def test_rank_label_name_accepts_spellings(name):
    assert rank_label_name(name) is not None
    assert rank_label_name(name + "_confidence") is None


@given(
    st.lists(st.none() | st.integers(-(2**40), 2**40), min_size=3, max_size=40).filter(lambda values: all(values[::2])),
    st.sampled_from(["{value}", "{index},{value}", "{index}\t{value}\r", "{value};{index}"]),
)
def test_parsers_round_trip(values, row_format):
    header = row_format.format(index="face", value="label") + "\n"
    text = format_rows(row_format, ["nan" if value is None else value for value in values], header)
    assert get_values(parse_label_text(text.encode())) == values
    assert get_values(parse_label_json(json.dumps({"labels": values}).encode())) == values
    assert get_values(parse_label_array(encode_array(np.array(values, float)[:, None]))) == values


FUZZ_SAMPLES = [
    (parse_label_text, format_rows("{value}").encode()),
    (parse_label_text, format_rows("{index},{value}", NAMES, header="face,part\n").encode()),
    (parse_label_text, b"leg\n1 4 5\nseat\n2 3\n"),
    (parse_label_json, json.dumps({"jaw": "upper", "labels": LABELS, "names": NAMES}).encode()),
    (parse_label_array, encode_array(np.array(LABELS, np.int16))),
    (parse_label_array, encode_array(np.array(NAMES))),
]
FUZZ_TOKENS = [*(bytes([byte]) for byte in b'\n\r\t ,;"#-.[]{}()0 9eU\xff'), b"", b"nan", b"1e999", b"9" * 30, b"null"]


@pytest.mark.parametrize(("parse", "sample"), FUZZ_SAMPLES, ids=range(len(FUZZ_SAMPLES)))
def test_parsers_return_consistent_columns_or_raise_input_error(parse, sample):
    rng = np.random.default_rng(0)
    accepted_count = 0
    for _ in range(1000):
        data = sample
        for _ in range(rng.integers(1, 5)):
            start = rng.integers(len(data) + 1)
            data = (
                data[:start] + FUZZ_TOKENS[rng.integers(len(FUZZ_TOKENS))] + data[start + rng.choice([0, 1, 1, 20]) :]
            )
        with contextlib.suppress(InputError):
            label_file = parse(data)
            accepted_count += 1
            assert label_file.default is None or label_file.default in label_file.columns
            for name, column in label_file.columns.items():
                assert len(get_values(label_file, name)) == len(column.values) > 0
                assert column.indices is None or len(column.indices) == len(column.values)
    assert accepted_count > 0
