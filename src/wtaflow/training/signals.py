"""Catching stop signals, so that a run can save a checkpoint before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that `STOP_SIGNALS` set. A second Ctrl-C interrupts at once."""
    stop_event = threading.Event()
    interrupts = []

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT:
            interrupts.append(signal_number)
        if len(interrupts) > 1:
            raise KeyboardInterrupt
        stop_event.set()

    # Only the main thread may handle signals.
    signals = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
