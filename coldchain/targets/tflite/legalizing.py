"""Turn an optimized model into LiteRT's builtin ops, or name all that stands in the way."""

from collections import defaultdict
from functools import wraps

from coldchain.core.errors import UnsupportedError
from coldchain.graph import checks, constants, decompositions, rewriting
from coldchain.graph.ir import Model, Node, Value
from coldchain.graph.merging import merge_equal_nodes
from coldchain.graph.rewrites import cleanup, ranks
from coldchain.graph.rewriting import Replacement, Rewrite
from coldchain.targets.tflite import trained, versions
from coldchain.targets.tflite.builtins import ACTIVATION, BUILTINS, PREFIX, STORABLE, spelt
from coldchain.targets.tflite.options import NEWEST, Profile
from coldchain.targets.tflite.rewrites import (
    activations,
    arithmetic,
    compounds,
    control,
    extremes,
    float64,
    fusing,
    gpu,
    halves,
    indexing,
    int64,
    integral,
    lanes,
    large_images,
    lists,
    partitions,
    tables,
    translating,
    windows,
)

MAX_RANK = 6  # XNNPACK takes no more, and some kernels abort the process above their limit
RANKS = dict.fromkeys(ranks.LOWERERS, 5) | {"Transpose": 6}  # older runtimes stop sooner than this one
LOWER_RANKS = {"tfl.BATCH_MATMUL": 5, "tfl.PAD": 5, "tfl.PADV2": 5}
ANY_RANK = spelt("RESHAPE SHAPE SQUEEZE EXPAND_DIMS CAST GATHER WHILE IF STRIDED_SLICE SIN COS")
PLACES_SHOWN = 3


def legalize(model: Model, profile: Profile) -> None:
    tidying = [cleanup.drop_identity, cleanup.fold_small_constants, cleanup.drop_cast, *gpu.FREE]
    tidying += [*([gpu.lower_rank] if profile.gpu or profile.integers else ()), *ranks.limit_ranks(_ranks(profile))]
    checks.untangle(model)
    control.translate_checks(model)
    rewriting.apply(model, [trained.keep_range, *decompositions.larger_ops(translating.OPS)])
    tables.embed(model)
    lists.densify(model)
    float64.narrow(model)
    rewriting.apply(model, control.REWRITES)
    if profile.float16:
        halves.prevent_overflow(model)
    if not (profile.gpu or profile.micro):
        rewriting.apply(model, [partitions.read_cache_when_due])
    rewriting.apply(model, tidying + ([] if profile.integers else partitions.REWRITES))
    merge_equal_nodes(model)
    rewriting.apply(model, [*tidying, *_activations(profile)])
    if profile.integers:
        rewriting.apply(model, [*integral.PATTERNS, *([integral.gelu_by_logistic] if profile.micro else [])])
        tidying += integral.REWRITES
    elif not profile.float16:  # which ends long before what is guarded against begins
        extremes.guard(model, profile.gpu)
    if profile.gpu:
        lanes.keep_finite(model)
    to_builtins = [
        *tidying,
        *(gpu.NEEDED if profile.gpu else ()),
        *int64.REWRITES,
        extremes.whole_power,
        *arithmetic.REWRITES,
        *decompositions.for_all_but(translating.OPS - _lacking(profile)),
        *compounds.REWRITES,
        *windows.REWRITES,
        *indexing.REWRITES,
        *translating.REWRITES,
        *(_no_newer(each, profile) for each in fusing.REWRITES),
    ]
    rewriting.apply(model, to_builtins)
    if not profile.micro:
        _spare_memory(model, profile)
    control.give_outputs_their_own_tensors(model)
    rewriting.apply(model, translating.REWRITES)  # the shapes that those copies read
    _refuse_leftovers(model)
    versions.refuse_newer(model, profile.oldest)


def _spare_memory(model: Model, profile: Profile) -> None:
    rules = [] if profile.gpu else [large_images.convolve_in_strips, large_images.resize_by_axis]
    if len(model.entries) == 1:  # these change weights, which entry points of other sizes would not share
        large_images.split_layers(model)
        rules.append(_no_newer(large_images.enlarge_by_depth, profile))
    rewriting.apply(model, [*rules, *translating.REWRITES])


def _ranks(profile: Profile) -> dict[str, int]:
    return RANKS if profile.oldest >= versions.RANK_6_SINCE else dict.fromkeys(RANKS, 5)


def _lacking(profile: Profile) -> set[str]:
    return {
        op for op, builtin in translating.RENAMED.items() if versions.RELEASES.get((builtin, 1), 0) > profile.oldest
    }


def _activations(profile: Profile) -> list[Rewrite]:
    """Bounds of infinity have no place on an integer grid."""
    usable = [each for each in activations.REWRITES if not (profile.integers and each is activations.mask_by_bounds)]
    return [_no_newer(each, profile) for each in usable]


def _no_newer(rule: Rewrite, profile: Profile) -> Rewrite:
    """The rewrite, but not where it gives an op that the oldest runtime or the GPU lacks."""

    @wraps(rule.apply)
    def checked(node: Node) -> Replacement:
        results = rule.apply(node)
        made = [results] if isinstance(results, Value) else results or ()
        return None if any(_is_too_new(value.node, profile) for value in made) else results

    return rule if profile.oldest == NEWEST and not profile.gpu else Rewrite(rule.ops, checked)


def _is_too_new(node: Node, profile: Profile) -> bool:
    beyond_gpu = node.op == "tfl.TRANSPOSE_CONV" and node.attrs.get(ACTIVATION)
    return versions.release(node) > profile.oldest or bool(profile.gpu and beyond_gpu)


def _refuse_leftovers(model: Model) -> None:
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for graph in model.graphs():
        for node in constants.split(graph)[0]:
            if obstacle := _obstacle(node):
                places[obstacle.removeprefix(PREFIX)][node.name] = None
    lines = []
    for obstacle, names in sorted(places.items()):
        shown = ", ".join(list(filter(None, names))[:PLACES_SHOWN])
        lines.append(f"  {obstacle}" + (f" (at {shown})" if shown else ""))
    if lines:
        raise UnsupportedError("\n".join(["TFLite has no builtin kernel for:", *lines]))


def _obstacle(node: Node) -> str | None:
    if node.op == "Placeholder":
        return None if node.output.dtype in STORABLE else f"an input of type {node.output.dtype}"
    if node.op not in BUILTINS:
        return node.op + (" at an unknown rank" if any(x.inferred_shape is None for x in node.inputs) else "")
    kernel, values = BUILTINS[node.op], [*node.inputs, *node.outputs]
    if node.inputs and (dtype := node.inputs[kernel.operand].dtype) not in kernel.dtypes:
        return f"{node.op} on {dtype}"
    if dtype := next((value.dtype for value in values if value.dtype not in STORABLE), ""):
        return f"{node.op} on {dtype}"
    rank = max(len(value.inferred_shape or ()) for value in values)
    if node.op not in ANY_RANK and rank > LOWER_RANKS.get(node.op, MAX_RANK):
        return f"{node.op} at rank {rank}"
    return None
