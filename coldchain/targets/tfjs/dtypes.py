"""TF.js has four types. Every other one is held in one of those."""

import numpy as np

from coldchain.store.arrays import Array

PROTO_NAMES = {"float32": "DT_FLOAT", "int32": "DT_INT32", "bool": "DT_BOOL", "string": "DT_STRING"}
HANDLES = {"resource": "DT_RESOURCE", "variant": "DT_VARIANT"}  # of lookup tables and tensor lists
SHORT_INTEGERS = ("int8", "uint8", "int16", "uint16")

HELD_IN = {
    **dict.fromkeys((*SHORT_INTEGERS, "uint32", "int64", "uint64"), "int32"),
    **dict.fromkeys(("float16", "bfloat16", "float64"), "float32"),
}


def narrow(dtype: str) -> str:
    return HELD_IN.get(dtype, dtype)


def fits(array: Array) -> bool:
    """Whether its integers survive as int32. A uint32 keeps its bits."""
    return array.dtype.name not in ("int64", "uint64") or np.array_equal(array, array.astype(np.int32))
