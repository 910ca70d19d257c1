"""Quantize the output of to_tfjs.py: python quantize_tfjs.py OUT MODE...

This is the last step of `convert_jax(quantization_dtype_map=...)`, without the minutes of converting again.
"""

import json
import sys
from pathlib import Path

from tensorflowjs.read_weights import read_weights
from tensorflowjs.write_weights import write_weights

out, *modes = sys.argv[1:]
model = json.loads(Path(out, "none", "model.json").read_text())
weights = read_weights(model["weightsManifest"], str(Path(out, "none")))
for mode in modes:
    folder = Path(out, mode)
    folder.mkdir(exist_ok=True)
    manifest = write_weights(weights, str(folder), write_manifest=False, quantization_dtype_map={mode: "*"})
    (folder / "model.json").write_text(json.dumps(model | {"weightsManifest": manifest}))
