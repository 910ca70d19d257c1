"""Quantities as people read them."""

from pydantic import ByteSize


def size_text(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
