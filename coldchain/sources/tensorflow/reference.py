"""The source model's own answers."""

from functools import partial

import tensorflow as tf

from coldchain.core.errors import ColdchainError
from coldchain.core.records import Example, Reference, Traced
from coldchain.sources import answers
from coldchain.sources.answers import nudged
from coldchain.sources.tensorflow.binding import Binding
from coldchain.sources.tensorflow.opened import OpenedSource
from coldchain.store.arrays import Arrays
from coldchain.tensorflow.calling import own_words

FIXES = {
    "given": "Correct the examples.",
    "random": "Give real `examples`.",
    "cropped": "If it takes only certain sizes, fix them in `inputs`, or state them in `constraints`.",
    "probe": "Give two different `examples` of one size.",
}


def reference(program: OpenedSource, bindings: dict[str, Binding], traced: Traced) -> Reference:
    numbers = {(each.inputs, each.step): number for number, each in enumerate(traced.examples, 1)}

    def ask(example: Example, given: Arrays, widened: bool = False) -> Arrays:
        bound = bindings[example.entry]
        inputs = {bound.inputs[name]: nudged(x, example.nudge) for name, x in given.items()}
        wide = [name for name, (dtype, _) in program.inputs(bound.source).items() if dtype == "int64"]
        inputs |= {name: inputs[name].astype("int64") for name in wide}  # they may be released as int32
        try:
            outputs = (program.call_in_float32 if widened else program.call)(bound.source, inputs)
        except (tf.errors.OpError, ValueError) as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            lacks_kernel = isinstance(error, tf.errors.NotFoundError | tf.errors.UnimplementedError)
            fix = "TensorFlow cannot run it on a CPU, so nothing can check a release. Export it without that op."
            raise ColdchainError(
                f"The source model fails on example {numbers.get((example.inputs, example.step))} "
                f"({example.origin}; {shapes}): {own_words(error)} {fix if lacks_kernel else FIXES[example.origin]}"
            ) from error
        kept = {name: outputs[own] for name, own in bound.outputs.items()} if outputs else {}
        specs = bound.signature.outputs
        return kept | {name: kept[name].astype("float32") for name in kept if specs[name].dtype == "float32"}

    return answers.reference(traced, ask, partial(ask, widened=True))
