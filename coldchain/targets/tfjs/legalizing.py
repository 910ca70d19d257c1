"""An optimized model, in the ops that TF.js has."""

from coldchain.core.errors import UnsupportedError
from coldchain.graph import checks, constants, decompositions, rewriting
from coldchain.graph.ir import Model
from coldchain.graph.rewrites import cleanup, layout
from coldchain.graph.rewrites.ranks import LOWERERS, limit_ranks
from coldchain.graph.rewriting import sparing_constants
from coldchain.graph.table import ELEMENTWISE
from coldchain.targets.tfjs import catalog
from coldchain.targets.tfjs.rewrites import (
    angles,
    broadcasting,
    control,
    convolutions,
    empty,
    floats,
    fusing,
    indexing,
    int64,
    integers,
    narrowing,
    products,
    strings,
    tables,
)

# WebGL stops at rank 6, and at 4 or 5 for some ops. Above 4, wasm moves elements a hundred times slower.
HIGHEST_RANKS = dict.fromkeys(LOWERERS, 4) | dict.fromkeys(ELEMENTWISE, 6) | {"SelectV2": 4}
TIDYING = [cleanup.fold_small_constants, layout.merge_reshapes, layout.merge_transposes]
EXPANSIONS = [
    *empty.REWRITES,
    *limit_ranks(HIGHEST_RANKS),
    *integers.REWRITES,
    *floats.REWRITES,
    *broadcasting.REWRITES,
    *decompositions.for_all_but(catalog.ATTRIBUTES.keys() - {"AvgPool3D"}),  # two pools in 2-D are faster
    *indexing.REWRITES,
    *products.REWRITES,
    *convolutions.REWRITES,
    tables.restore_shape,
]
FINISHING = [floats.keep_nan_in_relu6, products.copy_reshaped_right_side, control.keep_list_items]


def legalize(model: Model) -> None:
    tables.inline_vocabularies(model)
    checks.untangle(model)
    rewriting.apply(model, [int64.saturate_indices, int64.saturate_compared])
    rewriting.apply(model, decompositions.larger_ops(catalog.ATTRIBUTES))
    strings.translate(model)
    rewriting.apply(model, control.REWRITES)
    objections = narrowing.beyond_int32(model)
    narrowing.narrow(model)
    empty.pad_filtered(model)
    translated = control.translate_checks(model)
    rewriting.apply(model, sparing_constants([floats.tanh_gate_as_sigmoid, products.share_tied_tables(model)]))
    angles.guard(model)
    rewriting.apply(model, TIDYING + sparing_constants(EXPANSIONS))
    rewriting.apply(model, sparing_constants(broadcasting.FOR_SPEED))
    rewriting.apply(model, fusing.REWRITES)
    floats.spare_hard_swish(model)
    control.attach_checks(translated)
    rewriting.apply(model, sparing_constants(FINISHING))
    _refuse_the_rest(model, objections)


def _refuse_the_rest(model: Model, objections: dict[str, str]) -> None:
    """Each objection comes with the name of the first node that it applies to."""
    for graph in model.graphs():
        for node in constants.split(graph)[0]:
            if objection := catalog.objection(node):
                objections.setdefault(objection, node.name)
    if objections:
        lines = [f"  {what} (in {name})" if name else f"  {what}" for what, name in sorted(objections.items())]
        raise UnsupportedError("\n".join(["TF.js cannot run:", *lines]))
