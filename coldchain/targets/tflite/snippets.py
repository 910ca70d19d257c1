"""Code that loads and calls a published model. The flow's process writes it, so nothing heavy is imported."""

from coldchain.core.records import Signature, TensorSpec


def snippet(url: str, signatures: dict[str, Signature]) -> str:
    lines = [
        "import fsspec",
        "import numpy as np",
        "from ai_edge_litert.interpreter import Interpreter",
        "",
        f"with fsspec.open({url!r}) as file:",
        "    interpreter = Interpreter(model_content=file.read())",
    ]
    for entry, signature in signatures.items():
        inputs = ", ".join(f"{name!r}: {_example(name, spec)}" for name, spec in signature.inputs.items())
        lines += [
            "",
            f"run = interpreter.get_signature_runner({entry!r})",
            "types = {name: detail['dtype'] for name, detail in run.get_input_details().items()}",
            f"outputs = run(**{{{inputs}}})",
            *(f"print(outputs[{name!r}])" for name in signature.outputs),
        ]
    return "\n".join(lines)


def _example(name: str, spec: TensorSpec) -> str:
    """The type is read from the model, since `integer_io` changes it."""
    shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
    return f"np.full({shape}, b'', object)" if spec.dtype == "string" else f"np.zeros({shape}, types[{name!r}])"
