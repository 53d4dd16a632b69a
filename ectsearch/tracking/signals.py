"""Defers interrupting signals until a short critical section ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# SIGURG interrupts a search whose local raylet has exited.
_INTERRUPTING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGURG)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Record the interrupting signals that have a Python handler, and raise them again on exit."""
    # Python runs handlers only in the main thread. A signal mask there would just route signals to another thread.
    signal_numbers = _INTERRUPTING_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    received_signals: list[int] = []
    handlers = {number: signal.getsignal(number) for number in signal_numbers if callable(signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, lambda received_number, _: received_signals.append(received_number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received_number in received_signals:
            signal.raise_signal(received_number)
