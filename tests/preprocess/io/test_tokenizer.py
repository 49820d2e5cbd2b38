import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshmae_preprocess.io.text import parse_statements


@given(
    st.lists(st.floats(-1e100, 1e100).filter(lambda x: x == 0 or abs(x) > 1e-100), min_size=1),
    st.sampled_from(["%r", "%.9e", "%+.6f", "%G"]),
)
def test_tokenizer_matches_float(numbers, number_format):
    tokens = [number_format % number for number in numbers]
    actual = parse_statements(" ".join(tokens).encode()).values
    np.testing.assert_allclose(actual, [float(token) for token in tokens], rtol=1e-15)


def test_tokenizer_parses_non_finite_and_fortran_numbers():
    statements = parse_statements(
        b"nan -nan(ind) NaN 1.#QNAN -1.#IND00 inf -Infinity -1.#INF 1e999 0e999 1e-999 1.5D+02"
    )
    assert statements.is_number.all() and not statements.keywords.any()
    np.testing.assert_equal(statements.values, [*[np.nan] * 5, np.inf, -np.inf, -np.inf, np.inf, 0, 0, 150])


@pytest.mark.parametrize("token", [b"1,5", b"1.2.3", b"1e", b"-", b".", b"0x10", b"nano", b"info", b"1-2"])
def test_tokenizer_marks_invalid_number(token):
    assert parse_statements(b"v 1 " + token).is_number.tolist() == [True, False]
