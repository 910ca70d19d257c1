"""Tell a checkpoint file's format from its first bytes."""

import re
from typing import Literal

HEAD_BYTES = 16384
INDEX_SUFFIX = ".safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the safetensors limit

Format = Literal["safetensors", "index", "npz", "msgpack", "equinox", "jax_export", "pickle"]


def holds_weights(head: bytes) -> bool:
    """For picking among the files of a folder, where other binary data may happen to start like msgpack."""
    if format_of(head) == "msgpack":
        return bool(re.search(rb"\x93[\x90-\x9f].{0,80}[\xa4-\xb2](b?float|u?int|bool|complex)", head, re.DOTALL))
    return format_of(head) in ("safetensors", "npz")


def format_of(head: bytes) -> Format | None:
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first_member.endswith(b".npy") else "pickle" if first_member.endswith(b".pkl") else None
    if re.match(rb'(\xef\xbb\xbf)?\s*\{.*"weight_map"', head, re.DOTALL):
        return "index"
    if re.match(rb"\x80[\x02-\x05]|\(dp0\n|\}q\x00", head) or (head.startswith(b"\x93NUMPY") and b"'|O'" in head):
        return "pickle"
    if re.match(rb"(\{.*\n)?\x93NUMPY", head):
        return "equinox"
    if b"ML\xefR" in head and b"StableHLO_v" in head:
        return "jax_export"
    # A map that starts with a string or a small number as its key, a list of containers or arrays, or one array.
    a_map = rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9\xda\x00-\x1f]"
    a_list = rb"([\x91-\x9f]|\xdc..)[\x80-\x9f\xc7-\xc9\xd8\xdc\xde]"
    if re.match(a_map + b"|" + a_list + rb"|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93", head, re.DOTALL):
        return "msgpack"
    return None
