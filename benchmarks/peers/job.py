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
        self.signature = [tf.TensorSpec(rows[:1].shape, rows.dtype, name) for name, rows in self.examples.items()]
        self.folders = {mode: Path(out, mode) for mode in modes}
