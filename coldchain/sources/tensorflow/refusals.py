"""What cannot be frozen, named all at once and before any weight is read."""

import re
from collections.abc import Iterable, Sequence

from coldchain.core.errors import UnsupportedError
from coldchain.core.units import listed
from coldchain.graph.ir import Node
from coldchain.graph.table import CONTROL_FLOW
from coldchain.sources.tensorflow.inlining import SAVED
from coldchain.tensorflow import attributes

ASSIGNS = r"Assign.*|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply.+|CountUpTo)"
ASSIGNS += "|ResourceStridedSliceAssign|StridedSliceAssign|RngReadAndSkip|RngSkip|Stateful.*(Normal|Uniform|Binomial).*"
FILLS_TABLE = r"LookupTable(Insert|Remove|Import).*|InitializeTable.*"
OUTSIDE = r".*PyFunc.*|(Read|Write)File|MatchingFiles|Save(V2|Slices)?|Restore(V2|Slice)?|ImmutableConst|.*Reader(V2)?"
OUTSIDE += "|LoadAndRemapMatrix|GenerateVocabRemapping|MergeV2Checkpoints|DebugIdentity.*"
RANDOM = r"Random.*|Multinomial|(Parameterized)?TruncatedNormal|.*CandidateSampler|SampleDistortedBoundingBox.*"
OLD_CONTROL_FLOW = r"Switch|Merge|(Ref)?(Enter|Exit)"
# TensorFlow marks these as stateful, but they keep nothing from one call to the next.
HARMLESS = r"Assert|HashTableV2|LookupTable(Find|Size|Export)V2|TensorArray.*|XlaCallModule|Stack(P.+)?V2"

# Op patterns, what such an op does, and the fix. These count even where no output needs their result.
SIDE_EFFECTS = (
    (
        ASSIGNS,
        "is stateful: it changes a variable",
        "Make the state an input and an output, and export with training=False.",
    ),
    (
        FILLS_TABLE,
        "is stateful: it changes a lookup table",
        "Fill a tf.lookup.StaticHashTable when the model is built.",
    ),
    (OUTSIDE, "calls Python or uses files", "Do that outside the model, or with TensorFlow's own ops."),
)
IN_RESULTS = (
    (r"(Anonymous)?Mutable.*Table.*", "is stateful: its contents can change", "Use a tf.lookup.StaticHashTable."),
    (
        RANDOM,
        "is stateful: it draws new random numbers",
        "Export with training=False, or use tf.random.stateless_* with a seed.",
    ),
    (
        r"Xla(?!CallModule|Dynamic(Update)?Slice).+",
        "runs only within XLA",
        "Point `source` at the checkpoint and the model's code.",
    ),
    (
        OLD_CONTROL_FLOW,
        "is TensorFlow 1 control flow",
        "Export again after tf.compat.v1.enable_control_flow_v2(), and freeze only with lower_control_flow=False.",
    ),
)
MOST_NAMED = 5


def check(what: str, reached: Iterable[Node], needed: Sequence[Node]) -> None:
    """`reached` are all the ops that would run, and `needed` those that the results are computed from."""
    faults: dict[tuple[str, str], dict[str, None]] = {}
    read = {node.name for node in needed if node.op == SAVED}
    findings = [(node, _matching(node, SIDE_EFFECTS)) for node in reached if not _advances_unused_seed(node, read)]
    findings += [(node, _matching(node, IN_RESULTS) or _other_fault(node)) for node in needed]
    refused = set()
    for node, fault in findings:
        if fault and node not in refused:
            refused.add(node)
            faults.setdefault(fault, {})[_describe(node)] = None
    if faults:
        lines = [f"\n  {listed(nodes, MOST_NAMED)} {does}. {fix}" for (does, fix), nodes in faults.items()]
        raise UnsupportedError(f"{what} cannot be frozen:{''.join(lines)}")


def check_loading(reached: Iterable[Node]) -> None:
    """Loading may assign, fill tables and read the checkpoint."""
    outside = [node for node in reached if re.fullmatch(OUTSIDE, node.op) and node.op != "RestoreV2"]
    check("What the SavedModel runs when it is loaded", outside, [])


def _advances_unused_seed(node: Node, read: set[str]) -> bool:
    """Keras's recurrent layers draw their dropout masks even at inference, and then ignore them."""
    variable = _variable_of(node) or ""
    return "seed_generator" in variable and variable not in read


def _variable_of(node: Node) -> str | None:
    return node.inputs[0].node.name if node.inputs and node.inputs[0].op == SAVED else None


def _matching(node: Node, rules: Iterable[tuple[str, str, str]]) -> tuple[str, str] | None:
    return next(((does, fix) for pattern, does, fix in rules if re.fullmatch(pattern, node.op)), None)


def _other_fault(node: Node) -> tuple[str, str] | None:
    if node.op == SAVED or node.op in CONTROL_FLOW:
        return None
    if node.functions:
        return "calls a function in a way that cannot be inlined", "Use tf.while_loop or tf.cond in its place."
    if attributes.definition(node.op).is_stateful and not re.fullmatch(HARMLESS, node.op):
        return "is stateful", "Export a signature without it."
    return None


def _describe(node: Node) -> str:
    changed = _variable_of(node)
    return f"{node.op} of `{changed}`" if changed else f"{node.op} at `{node.name}`"
