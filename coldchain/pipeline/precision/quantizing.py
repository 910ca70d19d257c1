"""The quantize stage: write a target in its mode, or choose one for `auto` and `fit`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from coldchain.config.schema import Config
from coldchain.core.records import Artifact, Choices, Optimized
from coldchain.pipeline import stages
from coldchain.pipeline.precision import allocating
from coldchain.pipeline.precision.candidates import Candidates
from coldchain.pipeline.precision.remarks import remarks
from coldchain.pipeline.precision.search import Search
from coldchain.pipeline.staffing import graph_worker
from coldchain.quantization.plan import BARE, BY_CHANNEL, COMPENSATED, PLAIN
from coldchain.store.home import scratch
from coldchain.targets.options import Target
from coldchain.targets.registry import FORMATS
from coldchain.validation.trials import TargetTester
from coldchain.workers.pool import WorkerPool

UNQUANTIZED = Choices(mode="none")
STILL_NEEDED = 0.6  # of the budget: where earlier choices use less, these weights may do with fewer bits
STILL_FULL = 0.97  # of `max_size`
WORTH_MIXING = 0.95  # of the size at 8 bits, for `auto` to bring in 4
SIZE_ATTEMPTS = 4


def quantize(
    tester: TargetTester, optimized: Optimized, earlier: Callable[[], Choices | None] = lambda: None
) -> Artifact:
    """`earlier` gives the choices of the live release, if it was made for the same budget."""
    with scratch() as workspace, closing(tester):
        candidates, mode = Candidates(tester, optimized, workspace), tester.target.quantize
        search = Search(candidates)
        afresh = {"auto": _smallest, "fit": _most_faithful}.get(mode, partial(Search.within_budget, mode=mode))
        artifact = _as_before(search, earlier()) or afresh(search)
    notes = [*dict.fromkeys(candidates.notes), *remarks(artifact, search.modes.get(artifact.mode, 32))]
    return artifact.model_copy(update={"trials": candidates.trials, "notes": notes})


def unquantized(pool: WorkerPool, config: Config, optimized: Optimized, target: Target) -> Artifact:
    worker = FORMATS[target.format].files_worker(target, graph_worker(config))
    return pool.call(worker, stages.written, optimized, target, UNQUANTIZED)


def _as_before(search: Search, choices: Choices | None) -> Artifact | None:
    """A new checkpoint of one model mostly needs what the last one did."""
    candidates, target = search.candidates, search.tester.target
    if choices is None or choices.mode not in search.modes or (choices.effort and not candidates.calibration):
        return None
    is_mixed, integers = bool(choices.bits or choices.relaxed), search.tester.format.integer_only(target)
    if choices == search.first(choices.mode):
        return None  # that is where every search starts, or an answer that is quickly found again
    if (is_mixed and not target.mixed_precision) or choices.integer_only != (integers != "no"):
        return None
    if not set(choices.bits.values()) <= set(search.modes.values()):
        return None
    artifact = candidates.written(choices)
    if not choices.bits.keys() | choices.relaxed.keys() <= {layer.name for layer in artifact.layers}:
        return None
    if target.quantize == "fit" and target.max_size:
        is_apt = STILL_FULL * target.max_size <= artifact.size <= target.max_size
    else:
        is_apt = not is_mixed or candidates.judged(choices).uses(search.tester.budget) >= STILL_NEEDED * search.aim
    if not is_apt or not candidates.passes(choices):
        return None
    candidates.notes.append("The live release's choice of bits and rounding still holds, so there was no search.")
    return artifact


def _smallest(search: Search) -> Artifact:
    """Modes from 8 bits up until one meets the budget. Then 4 bits for the layers that can bear them."""
    candidates, modes = search.candidates, _one_mode_for_each_width(search)
    for bits in (8, 16):
        if bits not in modes:
            continue
        best = search.within_budget(modes[bits])
        if not best.layers or not best.choices or not candidates.passes(best.choices):
            continue
        if bits == 8 and 4 in modes and not best.kept and not best.choices.relaxed:
            smaller = _with_4_bits(search, modes[4], best)
            if smaller.size < best.size and smaller.choices and candidates.passes(smaller.choices):
                return smaller
        return best
    return candidates.written(UNQUANTIZED)


def _with_4_bits(search: Search, mode: str, at_8_bits: Artifact) -> Artifact:
    candidates, base = search.candidates, search.first(mode)
    if candidates.passes(base) or not search.tester.target.mixed_precision:
        return candidates.written(base)
    weights_at_8_bits = sum(layer.size for layer in at_8_bits.layers) / 4
    return search.mixed(base, most_bytes=WORTH_MIXING * weights_at_8_bits)


def _most_faithful(search: Search) -> Artifact:
    """The widest mode that fits, and what room is left goes to the layers that gain most by it."""
    candidates, target = search.candidates, search.tester.target
    limit, modes = target.max_size or 0, _one_mode_for_each_width(search)
    plain = candidates.written(Choices(mode=modes.get(8, modes[min(modes)])))
    floats = sum(layer.size for layer in plain.layers)
    for bits in (bits for bits in (32, 16) if bits in modes):
        may_fit = plain.size + 0.9 * floats * (bits - search.modes[plain.mode]) / 32 <= 1.02 * limit
        if may_fit and candidates.written(Choices(mode=modes[bits])).size <= limit:
            return candidates.written(Choices(mode=modes[bits]))
    bases = _ever_smaller(search, plain, limit)
    base = next((each for each in bases if candidates.written(each).size <= limit), bases[-1])
    room = limit - candidates.written(base).size
    if room <= 0 or not target.mixed_precision or not (widths := search.widths(base)):
        return candidates.written(base)
    weighed = search.weighed(base, widths, is_tried=False)
    for _ in range(SIZE_ATTEMPTS):
        curve = allocating.curve(weighed.options, room)
        choices = base.model_copy(update={"bits": curve[-1].bits})
        if (over := candidates.written(choices).size - limit) <= 0:
            return search.described(choices, weighed, curve)
        room = max(0, curve[-1].added - 2 * over)
    return candidates.written(base)


def _ever_smaller(search: Search, plain: Artifact, limit: int) -> list[Choices]:
    """Where `fit` may start. The examples bring transforms, which take a few bytes themselves, and so do blocks."""
    modes = _one_mode_for_each_width(search)
    effort, narrowest = COMPENSATED if search.candidates.calibration else PLAIN, modes[min(modes)]
    own = [Choices(mode=plain.mode, effort=effort, thrift=thrift) for thrift in (0, BARE)]
    bases = [*own, Choices(mode=plain.mode)] if plain.size <= limit else []
    if narrowest != plain.mode and sum(layer.size for layer in plain.layers) * min(modes) / 32 < limit:
        bases += [Choices(mode=narrowest, effort=effort, thrift=thrift) for thrift in (0, BY_CHANNEL, BARE)]
    return [*bases, Choices(mode=narrowest, thrift=BARE)]


def _one_mode_for_each_width(search: Search) -> dict[int, str]:
    needs_examples = () if search.candidates.calibration else search.tester.format.calibrated_modes
    return {bits: mode for mode, bits in reversed(search.modes.items()) if mode not in needs_examples}
