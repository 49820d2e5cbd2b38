import signal

from meshmae_jax.training.stopping import install_signal_handlers


def test_signal_handlers_record_first_signal_and_are_restored():
    previous_handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with install_signal_handlers() as poll_stop_signal:
        assert poll_stop_signal() == 0
        signal.raise_signal(signal.SIGTERM)
        assert poll_stop_signal() == signal.SIGTERM and signal.getsignal(signal.SIGTERM) == previous_handlers[0]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == previous_handlers
