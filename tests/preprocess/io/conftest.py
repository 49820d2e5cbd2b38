import numpy as np
import pytest

from meshmae_preprocess.errors import InputError
from meshmae_preprocess.io import read_mesh_file

INSERTIONS = [b"", b"-", b"9" * 25, b"\n", b"\0", b"\xff" * 4, b" ", b"e999", b"\\", b"#", b"nan", b".", b"0", b"7"]


@pytest.fixture
def read_data(tmp_path):
    """Returns a function that writes text or bytes to a file with the given suffix, and reads it as a mesh."""

    def read(suffix, data):
        path = tmp_path / f"mesh{suffix}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return read_mesh_file(path)

    return read


@pytest.fixture
def assert_valid_or_rejected(read_data):
    """Returns a function that checks that a file gives a consistent mesh or a one-line InputError."""

    def check(suffix, data):
        try:
            file = read_data(suffix, data)
        except InputError as error:
            assert "\n" not in str(error)
            return
        vertices, faces = file.mesh
        assert faces.min() >= 0 and np.isfinite(vertices[faces]).all()
        assert len(file.polygon_of_face) == len(faces)
        for attribute in file.attributes.values():
            assert len(attribute.values) == (file.num_polygons if attribute.level == "face" else len(vertices))
            assert not attribute.names or attribute.values.max() < len(attribute.names)

    return check


@pytest.fixture
def generate_mutations():
    """Returns a generator of seeded corruptions of a file: replaced, inserted and deleted bytes, and truncation."""

    def generate(original, count):
        rng = np.random.default_rng(0)
        for _ in range(count):
            data = bytearray(original)
            for _ in range(rng.integers(1, 4)):
                offset = int(rng.integers(300 if rng.random() < 0.3 else len(data)))
                insertion = INSERTIONS[rng.integers(len(INSERTIONS))]
                data[offset : offset + rng.choice([0, 1, len(insertion), 50])] = insertion
            yield bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)

    return generate
