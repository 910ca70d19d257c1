"""The command line that both official routes take: MODEL CHECKPOINT EXAMPLES OUT MODE..."""

import importlib
import sys
from pathlib import Path

import flax.serialization
import numpy as np
import tensorflow as tf


class Job:
    def __init__(self, model, checkpoint, examples, out, *modes):
        file, name = model.rsplit(":", 1)
        sys.path.insert(0, str(Path(file).parent))
        self.function = getattr(importlib.import_module(Path(file).stem), name)
        self.variables = flax.serialization.msgpack_restore(Path(checkpoint).read_bytes())
        self.examples = dict(np.load(examples))
        is_one_call = Path(examples).stem.startswith("call")  # and not rows, of which a call takes one
        call = {name: array if is_one_call else array[:1] for name, array in self.examples.items()}
        self.signature = [tf.TensorSpec(array.shape, array.dtype, name) for name, array in call.items()]
        self.folders = {mode: Path(out, mode) for mode in modes}
