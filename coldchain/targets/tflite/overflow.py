"""The gate for GPUs that compute in float16: nothing in the file, or computed from an example, may be too large."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from coldchain.core import progress
from coldchain.core.records import Example, Verdict
from coldchain.store.arrays import read_arrays
from coldchain.targets.tflite import reading

LARGEST = float(np.finfo(np.float16).max)
MOST_EXAMPLES = 32  # without XNNPACK, which would hide the tensors, each takes several times as long
SHOWN = 3
AS_GOOD_AS_INFINITE = ("MAXIMUM", "MINIMUM", "PADV2", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")


def check(path: Path, examples: Sequence[Example]) -> Verdict:
    file = reading.read(path)
    interpreter = Interpreter(
        str(path),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    largest: dict[str, float] = {}
    for signature in file.model.signatureDefs:
        entry, index = reading.text(signature.signatureKey), signature.subgraphIndex
        graph, run = file.model.subgraphs[index], interpreter.get_signature_runner(entry)
        read = [at for each in graph.operators if file.op(each) not in AS_GOOD_AS_INFINITE for at in each.inputs]
        floats = [int(at) for at in dict.fromkeys([*read, *graph.outputs]) if at >= 0 and not graph.tensors[at].type]
        own = [each for each in examples if each.entry == entry and each.origin != "probe"]
        for number, example in enumerate(own[:: -(-len(own) // MOST_EXAMPLES) or 1]):
            progress.say(f"float16: example {number + 1}")
            run(**read_arrays(example.inputs))
            for at in (at for at in floats if not number or not graph.tensors[at].buffer):
                array = np.abs(interpreter.get_tensor(at, index))
                # LiteRT's own kernels give the largest float for an infinity, which is one in float16 too.
                limit = np.inf if graph.tensors[at].buffer else np.finfo(np.float32).max
                origin = reading.origin(graph.tensors[at])
                largest[origin] = max(largest.get(origin, 0), float(array.max(initial=0, where=array < limit)))
    if not (over := [origin for origin, size in largest.items() if size > LARGEST]):
        reached = max(largest.values(), default=0)
        return Verdict(gate="float16", passed=True, detail=f"Tensors reach {reached:,.0f}, within {LARGEST:,.0f}.")
    shown = "".join(f"\n  {origin} reaches {largest[origin]:.3g}" for origin in over[:SHOWN])
    detail = (
        f"A phone's GPU computes in float16, which ends at {LARGEST:,.0f}:{shown}\nScale those steps down, "
        "or turn off reduced precision in your app's GPU options and set `gpu_precision: float32`."
    )
    return Verdict(gate="float16", passed=False, detail=detail)
