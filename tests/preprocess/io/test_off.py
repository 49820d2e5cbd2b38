import pytest

from meshmae_preprocess.errors import InputError

VERTICES = "0 0 0\n1 0 0\n0 1 0\n"


@pytest.mark.parametrize("trailer", ["</filter>\n1 2 3\n", "made by a tool\n", "3 objects were exported\n", "0 1\n"])
def test_off_ignores_text_after_last_face(read_data, trailer):
    assert read_data(".off", f"OFF\n3 1 0\n{VERTICES}3 0 1 2\n{trailer}").mesh.faces.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("color", ["255 0 51", "1.0 0.0 0.2 1.0"])
def test_off_reads_face_colors(read_data, color):
    colors = read_data(".off", f"OFF\n3 2 0\n{VERTICES}3 0 1 2 {color}\n3 0 2 1\n").attributes["colors"]
    assert colors.level == "face" and colors.values[0].tolist() == [255, 0, 51]
    assert colors.valid.tolist() == [True, False]


def test_off_reads_vertex_colors_after_normals(read_data):
    vertices = VERTICES.replace("\n", " 0 0 1 10 20 30 255\n")
    colors = read_data(".off", f"CNOFF\n3 1 0\n{vertices}3 0 1 2\n").attributes["colors"]
    assert colors.level == "vertex" and colors.values.tolist() == [[10, 20, 30]] * 3


def test_off_reads_color_index(read_data):
    assert read_data(".off", f"OFF\n3 1 0\n{VERTICES}3 0 1 2 9\n").attributes["color_index"].values.tolist() == [9]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3 60000000 0\n", "exceed the limit"),
        ("3 4000000 0\n0 0 0\n", "truncated"),
        (f"3 1 0\n{VERTICES}3 0 1 2\n3 0 2 1\n", "wrong counts"),
        (f"3 1 0\nv {VERTICES}3 0 1 2\n", "not a number"),
        (f"3 1 0\n{VERTICES}0.5 0 1\n", "invalid corner count"),
    ],
)
def test_off_rejects_invalid_body(read_data, text, cause):
    with pytest.raises(InputError, match=cause):
        read_data(".off", "OFF\n" + text)
