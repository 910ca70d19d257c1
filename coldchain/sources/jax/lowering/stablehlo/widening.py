"""A module with float32 in place of its 16-bit floats.

A release may answer as this does, so it is made from the module's text, and owes nothing to our reading of its ops.
"""

import re

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from coldchain.sources.jax.lowering import compat
from coldchain.sources.jax.lowering.stablehlo import attributes

NARROW = re.compile(r"(?<=[<x])b?f16>")
CONSTANT = re.compile(r"dense<([^>]*)> : (tensor<[\dx]*?)(b?f16)>")


def in_float32(serialized: bytes) -> bytes | None:
    """It has the same inputs and outputs. None if there is nothing to widen, or if the bits themselves are used."""
    with compat.mlir_context() as context:
        module = stablehlo.deserialize_portable_artifact(context, serialized)
        text = module.operation.get_asm()
        if not NARROW.search(text):
            return None
        main = next(op for op in module.body.operations if op.operation.attributes["sym_name"].value == "main")
        written = ir.TypeAttr(main.operation.attributes["function_type"]).value
        text = _widened(CONSTANT.sub(_constant, text)).replace("func.func public @main(", "func.func private @widened(")
        caller = _caller(list(map(str, written.inputs)), list(map(str, written.results)))
        try:
            widened = ir.Module.parse(f"{text.rstrip().removesuffix('}')}{caller}}}")
        except ir.MLIRError:
            return None
        version = re.findall(rb"StableHLO_v([\d.]+)", serialized[:100])[0].decode()
        return bytes(stablehlo.serialize_portable_artifact(widened, version, True))


def _widened(text: str) -> str:
    return NARROW.sub("f32>", text)


def _constant(found: re.Match[str]) -> str:
    elements = attributes.from_text(found[1], attributes.written_dtype(found[3])).astype(np.float32)
    return f'dense<"0x{elements.tobytes().hex()}"> : {found[2]}f32>' if elements.size else found[0]


def _caller(inputs: list[str], outputs: list[str]) -> str:
    def names(stem: str, types: list[str]) -> str:
        return ", ".join(f"%{stem}{at}" for at in range(len(types)))

    parameters = ", ".join(f"%given{at}: {kind}" for at, kind in enumerate(inputs))
    signature = _widened(f"({', '.join(inputs)}) -> ({', '.join(outputs)})")
    lines = [
        f"func.func public @main({parameters}) -> ({', '.join(outputs)}) {{",
        *(f"%wide{at} = stablehlo.convert %given{at} : ({x}) -> {_widened(x)}" for at, x in enumerate(inputs)),
        f"{names('exact', outputs)} = func.call @widened({names('wide', inputs)}) : {signature}",
        *(f"%result{at} = stablehlo.convert %exact{at} : ({_widened(x)}) -> {x}" for at, x in enumerate(outputs)),
        f"return {names('result', outputs)} : {', '.join(outputs)}",
        "}",
    ]
    return "\n".join(lines)
