"""Long work says how far it is. In a worker, the words travel to whoever shows progress."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(text: str) -> None:
    if hear := listener.get():
        hear(text)
