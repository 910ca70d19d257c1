"""Run a graph in TensorFlow exactly as it is written, as the yardstick for rewrites."""

from coldchain.graph import constants, ops, rewriting, storage
from coldchain.graph.ir import DEFAULT_ENTRY, Graph, Model, Node
from coldchain.tensorflow.startup import import_tensorflow


def run(model, inputs):
    import_tensorflow()
    import tensorflow as tf

    from coldchain.tensorflow import to_tensorflow

    @rewriting.rewrite("ImmutableConst", "Variable")
    def inline(node):
        value = node.attrs["value"] if node.op == "Variable" else constants.evaluate(node.output)
        return Node("Const", [], [(node.output.dtype, value.shape)], {"value": value}).output

    model = storage.load(storage.save(model))
    rewriting.apply(model, [inline])
    exported = to_tensorflow.export(model.entries[DEFAULT_ENTRY])
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = -1
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        tf.graph_util.import_graph_def(exported.graph_def, name="")
        return session.run(exported.outputs, {exported.inputs[name]: array for name, array in inputs.items()})


def model_of(build, dynamic=(), **inputs):
    """`build` takes a placeholder per input and returns one value or a list. `dynamic` axes have no fixed size."""
    slots = {
        name: ops.placeholder(array.dtype.name, tuple(None if at in dynamic else n for at, n in enumerate(array.shape)))
        for name, array in inputs.items()
    }
    results = build(**slots)
    results = results if isinstance(results, list) else [results]
    return Model({DEFAULT_ENTRY: Graph(slots, {f"output_{at}": value for at, value in enumerate(results)})})
