"""Making Ctrl-C wait for a safe moment."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class InterruptGuard:
    """Inside ``with guard:``, Ctrl-C waits for the block's end, so that no update or row is left half written."""

    def __init__(self) -> None:
        self._holding = self._pending = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield  # someone else decides what Ctrl-C means
            return
        signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._holding or self._pending:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._pending = True

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *_: object) -> None:
        pending, self._holding, self._pending = self._pending, False, False
        if pending:
            raise KeyboardInterrupt
