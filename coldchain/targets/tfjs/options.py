"""The options of a TF.js target."""

from typing import Literal

from pydantic import Field

from coldchain.targets.options import Target

Backend = Literal["wasm", "cpu", "webgl", "webgpu"]
IN_BROWSER = ("webgl", "webgpu")


class TFJSTarget(Target):
    format: Literal["tfjs"]
    quantize: Literal["none", "auto", "fit", "float16", "uint16", "uint8"] = "none"
    """How weights are stored. `auto` is the smallest model within the budget, `fit` the best within `max_size`."""
    backends: list[Backend] | None = Field(None, min_length=1)
    """Where the model is validated. Default: `[wasm, cpu]`, or `[wasm]` above 20 MB of weights."""
    writer: Literal["coldchain", "tensorflowjs"] = "coldchain"
    """What writes the files. `tensorflowjs` is the official package, from `coldchain[tensorflowjs]`."""
