"""JavaScript that loads and calls a published model."""

import json

from coldchain.core.records import Signature, TensorSpec
from coldchain.targets.tfjs import dtypes


def snippet(url: str, signatures: dict[str, Signature]) -> str:
    signature = signatures.get("serving_default") or next(iter(signatures.values()))
    address = f"{url.rstrip('/')}/model.json".replace("gs://", "https://storage.googleapis.com/", 1)
    inputs = "".join(f"  {json.dumps(name)}: {_example(spec)},\n" for name, spec in signature.inputs.items())
    answer = "output" if len(signature.outputs) == 1 else "outputs"
    shown = "output" if answer == "output" else f"outputs[{json.dumps(next(iter(signature.outputs)))}]"
    serve = (
        "" if address.startswith("http") else "// Serve this folder over HTTP, or try it with `coldchain preview`.\n"
    )
    return (
        'import * as tf from "@tensorflow/tfjs";\n\n'
        f"{serve}const model = await tf.loadGraphModel({json.dumps(address)});\n"
        f"const {answer} = await model.predictAsync({{\n{inputs}}});\n"
        f"console.log(await {shown}.array());\n"
    )


def _example(spec: TensorSpec) -> str:
    shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
    return f'tf.fill({shape}, "")' if spec.dtype == "string" else f'tf.zeros({shape}, "{dtypes.narrow(spec.dtype)}")'
