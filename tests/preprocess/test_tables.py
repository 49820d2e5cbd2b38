from hypothesis import given, strategies

from meshmae_preprocess.tables import decode_table, encode_table


def test_encode_table_escapes_formulas_but_not_numbers():
    cells = ["=1+1", " @a", "-1+1", "+1", "-3", "-0.25", "-1.5e-07", "a=b"]
    assert encode_table([cells], "a.csv") == b"'=1+1,' @a,'-1+1,'+1,-3,-0.25,-1.5e-07,a=b\n"


@given(strategies.lists(strategies.lists(strategies.text('a=-",\t\n\r é'), min_size=2)), strategies.booleans())
def test_decode_table_returns_rows_that_encode_to_the_same_bytes(rows, is_tab_separated):
    name = "a.tsv" if is_tab_separated else "a.csv"
    data = encode_table(rows, name)
    assert len(decode_table(data, name)) == len(rows) and encode_table(decode_table(data, name), name) == data
