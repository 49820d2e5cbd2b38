import errno
from unittest import mock

import pytest

from meshmae_preprocess.errors import RETRY_DELAYS, exit_on_input_error, retry_io


@pytest.fixture(autouse=True)
def skip_delays(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_retry_io_returns_result_after_transient_errors():
    operation = mock.Mock(side_effect=[OSError(errno.EIO, "Input/output error"), TimeoutError(), "data"])
    assert retry_io(operation) == "data"


@pytest.mark.parametrize(
    ("error", "expected_calls"),
    [
        (OSError(errno.EIO, "Input/output error"), len(RETRY_DELAYS) + 1),
        (OSError(errno.ENOSPC, "No space left on device"), 1),
        (FileNotFoundError("a.obj"), 1),
        (ValueError("not an I/O error"), 1),
    ],
)
def test_retry_io_raises_original_error(error, expected_calls):
    operation = mock.Mock(side_effect=error)
    with pytest.raises(type(error)) as raised:
        retry_io(operation)
    assert raised.value is error and operation.call_count == expected_calls


def test_exit_on_input_error_names_memory_error():
    with pytest.raises(SystemExit, match=r"^error: out of memory$"), exit_on_input_error():
        raise MemoryError
