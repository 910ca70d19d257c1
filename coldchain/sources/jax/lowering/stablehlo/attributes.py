"""MLIR's types and attributes as NumPy's and Python's."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from coldchain.core.errors import UnsupportedError

KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
OTHER_TYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}


def dtype_of(tensor_type: Any) -> Any:
    """As JAX holds it: without x64, a 64-bit type narrows."""
    return jax.dtypes.canonicalize_dtype(written_dtype(tensor_type))


def written_dtype(tensor_type: Any) -> Any:
    name = str(getattr(tensor_type, "element_type", tensor_type))
    if name in OTHER_TYPES:
        return np.dtype(OTHER_TYPES[name])
    if (match := re.fullmatch(r"(b?f|u?i)(\d+)(E\w+)?", name)) is None:
        raise UnsupportedError(f"The exported program has values of the type {name}, which cannot be converted.")
    return jnp.dtype(KINDS[match[1]] + match[2] + (f"_{match[3].lower()}" if match[3] else ""))


def plain(attribute: Any) -> Any:
    """An attribute of one of MLIR's own kinds. StableHLO's own stay as they are."""
    if isinstance(attribute, ir.DenseElementsAttr):
        return np.array(attribute).reshape(attribute.type.shape).tolist() if len(attribute) else []
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr | ir.ArrayAttr):
        return [plain(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {attribute[at].name: plain(attribute[at].attr) for at in range(len(attribute))}
    if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr | ir.FloatAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    return attribute


def constant(operation: Any) -> Any:
    written = operation.results[0].type
    dtype, shape = written_dtype(written), tuple(written.shape)
    if dtype.kind in "fiu" and dtype.itemsize > 1 and dtype.name != "bfloat16" and 0 not in shape:
        elements = np.asarray(operation.attributes["value"])
    else:
        text = operation.get_asm(use_local_scope=True, assume_verified=True)
        elements = from_text(text.partition("dense<")[2].partition("> :")[0], dtype)
    # The bindings lend MLIR's own memory, so all is copied: of one number that fills a tensor, only that number.
    if elements.size == 1 or (elements.size and not any(elements.strides)):
        return np.broadcast_to(elements.flat[0].astype(dtype_of(written)), shape)
    return elements.astype(dtype_of(written)).reshape(shape)


def from_text(text: str, dtype: Any) -> Any:
    """For the types that MLIR's bindings have no buffer for."""
    if text.startswith('"0x'):
        data = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        return data != 0 if dtype.kind == "b" else data.view(dtype)
    part = np.zeros((), dtype).real.dtype if dtype.kind == "c" else dtype

    def number(word: str) -> Any:
        if word.startswith("0x"):  # NaN and infinity are written as their bits
            return np.array(int(word, 16), f"u{part.itemsize}").view(part)
        return np.array(word == "true" if dtype.kind == "b" else float(word)).astype(part)

    return np.array([number(word) for word in re.findall(r"[^\s,\[\]()]+", text)], part).view(dtype)
