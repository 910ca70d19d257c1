"""Call a loaded model on examples, and time it."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from coldchain.core.records import Example, Timed
from coldchain.store.arrays import Arrays, read_arrays
from coldchain.store.rollouts import Roller, first_rollout
from coldchain.targets.base import Runtime

TIMED_CALLS = 5
TIMING_SECONDS = 0.25  # calls are repeated for a steadier latency only while they are cheap


@dataclass(frozen=True)
class _Call:
    example: Example
    shapes: dict[str, tuple[int, ...]]
    seconds: float


class TimedModel:
    """A model with `state` gets its own, never the source's, so its errors add up as they will in use."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._roller = runtime, Roller(self._call)
        self._calls: dict[str, list[_Call]] = defaultdict(list)
        self._seconds = 0.0

    def answer(self, example: Example) -> Arrays:
        inputs, outputs = self._roller.run(example)
        state = rollout.state if (rollout := first_rollout([example])) else {}
        shapes = {name: array.shape for name, array in inputs.items() if name not in state}
        self._calls[example.entry].append(_Call(example, shapes, self._seconds))
        return outputs

    def latency(self) -> tuple[float, Timed]:
        """The median over the examples of the slowest entry point, without the call that warms it up."""
        slowest = max(map(self._median, self._calls.values()), key=lambda call: call.seconds)
        return slowest.seconds, Timed(entry=slowest.example.entry, shapes=slowest.shapes)

    def tokens_per_second(self) -> float | None:
        """Of the calls that read the fewest tokens."""
        rollout = first_rollout(call.example for calls in self._calls.values() for call in calls)
        if not (rollout and (decoding := rollout.decoding)):
            return None
        calls = [call for call in self._calls.get(decoding.entry, []) if call.example.origin != "cropped"]
        shortest = min((call.shapes[decoding.tokens] for call in calls), key=lambda shape: shape[::-1], default=None)
        seconds = [call.seconds for call in calls if call.shapes[decoding.tokens] == shortest]
        return 1 / max(statistics.median_low(seconds), 1e-6) if seconds else None

    def _call(self, entry: str, inputs: Arrays) -> Arrays:
        answer = self._runtime.call(entry, inputs)
        self._seconds = answer.seconds
        return answer.outputs

    def _median(self, calls: list[_Call]) -> _Call:
        first, timed = calls[0], [call for call in calls[1:] if call.example.origin != "cropped"]
        while len(timed) < TIMED_CALLS:
            seconds = [call.seconds for call in timed]
            if sum(seconds) + min(seconds, default=first.seconds) >= TIMING_SECONDS:
                break
            self._call(first.example.entry, read_arrays(first.example.inputs))
            timed.append(_Call(first.example, first.shapes, self._seconds))
        return sorted(timed, key=lambda call: call.seconds)[(len(timed) - 1) // 2] if timed else first
