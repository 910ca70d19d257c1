"""Our own rewrites, up to where formats part ways."""

from coldchain.graph import checks, rewriting
from coldchain.graph.ir import Model
from coldchain.graph.merging import merge_equal_nodes
from coldchain.graph.rewrites import (
    caches,
    cleanup,
    gates,
    guards,
    layers,
    layout,
    normalizing,
    norms,
    patterns,
    pointwise,
    products,
    rotary,
    slices,
    softmax,
)

SIMPLIFYING = [
    cleanup.drop_identity,
    cleanup.drop_cast,
    cleanup.fold_fixed_shapes,
    cleanup.fold_small_constants,
    cleanup.constant_last,
    cleanup.drop_neutral_operand,
    cleanup.drop_neutral_truth,
    cleanup.drop_infinite_bound,
    cleanup.drop_settled_select,
    cleanup.drop_copy,
    normalizing.synonym,
    normalizing.add_n,
    normalizing.bias_add,
    normalizing.batch_norm,
    normalizing.channels_last,
    normalizing.einsum,
    layout.as_reshape,
    layout.merge_reshapes,
    layout.merge_transposes,
    layout.merge_broadcasts,
    layout.reshape_before_broadcast,
    layout.drop_broadcast,
    layout.sink_broadcast,
    slices.gather_as_slice,
    slices.slice_at_source,
    slices.size_at_source,
    slices.rejoin_slices,
    layers.as_dense_layer,
]
RECOGNISING = [
    patterns.relu,
    patterns.relu6,
    *softmax.REWRITES,
    patterns.mean,
    patterns.average_pool,
    norms.square,
    norms.reciprocal_root,
    norms.centre_first,
]
CANONICAL = [
    patterns.keep_reduced_axes,
    layers.weights_on_the_right,
    norms.drop_floor_of_variance,
    norms.gain_last,
    norms.positions_before_groups,
    slices.slice_before_moving,
    *rotary.REWRITES,
    products.share_repeated_heads,
    products.swap_flipped_operands,
]
FUSING = [
    patterns.keep_reduced_axes,
    layout.sink_transposes,
    layout.sink_transposes_past_softmax,
    layout.sink_transposes_along_axes,
    layout.absorb_transposes,
    products.swap_flipped_operands,
    products.scale_queries,
    layers.hoist_above_reshape,
    layers.fold_into_layer,
    pointwise.layer_before_enlarging,
    pointwise.bias_before_enlarging,
]


def simplify(program: Model) -> None:
    """Before the freezer and Grappler, whose time goes by the node. Half of a lowered graph's do nothing new."""
    rewriting.apply(program, SIMPLIFYING)
    merge_equal_nodes(program)


def optimize(model: Model) -> None:
    """After Grappler, with the weights bound."""
    merge_equal_nodes(model)
    rewriting.apply(model, SIMPLIFYING + RECOGNISING)  # before anything moves that the patterns look for
    rewriting.once(model, [gates.gelu])
    guards.drop_settled(model)
    caches.shorten_chains(model, SIMPLIFYING)
    merge_equal_nodes(model)
    rewriting.apply(model, SIMPLIFYING + CANONICAL)
    merge_equal_nodes(model)
    rewriting.apply(model, SIMPLIFYING + FUSING)
    # Once transposes have met. Entry points share weights, so none may change them to suit its own sizes.
    own = [pointwise.fold_gain_into_layer] if len(model.entries) == 1 else []
    rewriting.apply(model, [*SIMPLIFYING, layout.merge_moves, layout.sink_reshapes, *FUSING, *own])
    rewriting.apply(model, [*SIMPLIFYING, layers.pad_without_sentinel])  # once what feeds a pool is in sight
    merge_equal_nodes(model)
    checks.drop_settled(model)
