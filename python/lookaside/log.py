"""Warnings that would otherwise come with every request."""

import logging
import time

logger = logging.getLogger("lookaside")

_INTERVAL_SECONDS = 60
_MAX_REMEMBERED = 1000
_last_logged: dict[str, float] = {}


def warn(message: str) -> None:
    """Logs each message at most once a minute."""
    now, last = time.monotonic(), _last_logged.get(message)
    if last is None or now - last >= _INTERVAL_SECONDS:
        if len(_last_logged) >= _MAX_REMEMBERED:
            _last_logged.clear()
        _last_logged[message] = now
        logger.warning("%s", message)
