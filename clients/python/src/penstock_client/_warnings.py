"""Warnings that every call could cause, held to one a minute on each subject."""

import logging
import threading
import time

log = logging.getLogger("penstock_client")

INTERVAL = 60.0
MAX_SUBJECTS = 64


class Warnings:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._since = time.monotonic()
        self._lock = threading.Lock()

    def give(self, text: str) -> None:
        with self._lock:
            if time.monotonic() >= self._since + INTERVAL:
                self._given, self._since = set(), time.monotonic()
            if text in self._given or len(self._given) >= MAX_SUBJECTS:
                return
            self._given.add(text)
        log.warning("%s", text)
