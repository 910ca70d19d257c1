"""The source model's own answers."""

from collections.abc import Sequence

import tensorflow as tf

from coldchain.core import progress
from coldchain.core.errors import ColdchainError
from coldchain.core.records import Example, Reference
from coldchain.sources.answers import Answers, nudged
from coldchain.sources.tensorflow.binding import Binding
from coldchain.sources.tensorflow.opened import OpenedSource
from coldchain.store.arrays import read_arrays
from coldchain.tensorflow.calling import own_words

FIXES = {
    "given": "Correct the examples.",
    "random": "Give real `examples`.",
    "cropped": "If it takes only certain sizes, fix them in `inputs`, or state them in `constraints`.",
    "probe": "Give two different `examples` of one size.",
}


def reference(program: OpenedSource, bindings: dict[str, Binding], examples: Sequence[Example]) -> Reference:
    collected = Answers()
    for number, example in enumerate(examples, 1):
        progress.say(f"source model: example {number} of {len(examples)}")
        bound = bindings[example.entry]
        inputs = {bound.inputs[name]: nudged(x, example.nudge) for name, x in read_arrays(example.inputs).items()}
        wide = [name for name, (dtype, _) in program.inputs(bound.source).items() if dtype == "int64"]
        inputs |= {name: inputs[name].astype("int64") for name in wide}  # they may be released as int32
        try:
            answers, exact = program.call(bound.source, inputs), program.call_in_float32(bound.source, inputs)
        except (tf.errors.OpError, ValueError) as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            raise ColdchainError(
                f"The source model fails on example {number} ({example.origin}; {shapes}): {own_words(error)} "
                f"{FIXES[example.origin]}"
            ) from error
        specs = bound.signature.outputs
        kept = {name: answers[own] for name, own in bound.outputs.items()}
        kept |= {name: kept[name].astype("float32") for name in kept if specs[name].dtype == "float32"}
        collected.add(kept, {name: exact[own].astype(kept[name].dtype) for name, own in bound.outputs.items() if exact})
    return collected.reference()
