import hashlib
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest

from hf_cflat import Interrupted
from hf_cflat.trainer import signals
from hf_cflat.trainer.signals import defer_signals, raise_if_stop_requested, stop_on_signals


def test_deferred_signal_is_raised_by_the_outermost_block():
    has_finished = False
    with pytest.raises(Interrupted), stop_on_signals():
        with defer_signals():
            with defer_signals():
                signal.raise_signal(signal.SIGTERM)
            raise_if_stop_requested()
            has_finished = True
        pytest.fail("The signal was lost.")
    assert has_finished
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1


def test_handler_of_the_program_stays_installed():
    received = []
    signal.signal(signal.SIGTERM, lambda signal_number, frame: received.append(signal_number))
    try:
        with stop_on_signals():
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert received == [signal.SIGTERM]


def run_long_native_call():
    with stop_on_signals():
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Runs for minutes, and checks no signal.


def run_slow_save():
    with pytest.raises(Interrupted), defer_signals():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(2.5 * signals.STOP_TIMEOUT_SECONDS)
    sys.exit(7)


@pytest.mark.parametrize(("target", "expected_exit_code"), [(run_long_native_call, 143), (run_slow_save, 7)])
def test_watchdog_ends_a_native_call_but_not_a_save(monkeypatch, target, expected_exit_code):
    monkeypatch.setattr(signals, "STOP_TIMEOUT_SECONDS", 0.3)
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == expected_exit_code
