"""SIGINT and SIGTERM: a prompt exit even while the main thread runs compiled code, or a deferred one."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

GRACE_SECONDS = 3.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
#: Set while the watchdog is to ignore the next signal, which `defer_stop_signal` handles.
_is_deferring = threading.Event()


def install_signal_watchdog(message: str) -> None:
    """Print `message` and exit if the process still runs `GRACE_SECONDS` after SIGINT or SIGTERM.

    Call this from the main thread of the command-line process; a store tolerates an exit at any point. Python
    runs signal handlers only between the main thread's bytecodes, but writes the signal number to the wakeup
    socket immediately, where a daemon thread receives it.
    """
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def wait_for_signal() -> None:
        while True:
            if (signal_number := receiver.recv(1)[0]) in _STOP_SIGNALS:
                if not _is_deferring.is_set():
                    break
                _is_deferring.clear()
        time.sleep(GRACE_SECONDS)
        os.write(2, f"{message}\n".encode())
        os._exit(128 + signal_number)

    threading.Thread(target=wait_for_signal, daemon=True).start()


@contextmanager
def defer_stop_signal() -> Iterator[Callable[[], bool]]:
    """Postpone the first SIGINT or SIGTERM until the block ends, and yield a function that tells whether one came.

    A second signal acts immediately. Outside the main thread, which alone receives signals, nothing is deferred.
    """
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: handler
        for number in _STOP_SIGNALS
        if is_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)

    def record_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        restore_handlers()

    for number in previous_handlers:
        signal.signal(number, record_signal)
        _is_deferring.set()
    try:
        yield lambda: bool(received_signals)
    finally:
        restore_handlers()
        _is_deferring.clear()
    if received_signals:
        signal.raise_signal(received_signals[0])
