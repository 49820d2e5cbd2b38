import subprocess
import sys

import numpy as np

from meshmae_preprocess.dataset.records import encode_record


def test_record_has_bytes_of_tfds_example():
    from tensorflow_datasets.proto import tf_example_pb2

    data = encode_record({"file": "ä.obj", "key": "", "label": -1, "scale": [2.0], "face_labels": np.empty((0, 64))})
    message = tf_example_pb2.Example.FromString(data)
    assert message.features.feature["label"].int64_list.value == [-1]
    assert message.SerializeToString(deterministic=True) == data


def test_decoding_imports_nothing():
    """Reader threads decode their first records at the same time, which the lazy imports of TFDS do not survive."""
    script = (
        "import sys; from meshmae_preprocess.dataset import records; before = set(sys.modules);"
        "records.decode_record(records.encode_record({'label': 1})); print(set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
