"""What a format has to provide. Its package stays light to import: heavy imports sit in the methods."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, Literal, TypeVar

from coldchain.core.records import Example, Layer, Signature, Traced, Verdict
from coldchain.quantization.plan import Plan, Width
from coldchain.targets.options import Target

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.quantization.quantizer import Scheme
    from coldchain.quantization.statistics import Statistics
    from coldchain.store.arrays import Arrays
    from coldchain.targets.snippets import Snippet, Usage

T = TypeVar("T", bound=Target)


@dataclass(frozen=True)
class Answer:
    outputs: Arrays
    seconds: float  # inside the runtime


class Runtime(ABC):
    """A stock runtime, imported and ready, that loads a model as its users would.

    A model that does not load or run raises `GateError` with the runtime's own words.
    """

    version: str
    is_trial = False  # only its answers count, so it may keep parts of one model for the next
    arena: int | None = None  # all the memory that the loaded model needs, where the runtime can tell

    @property
    def pid(self) -> int:
        """The process whose memory the model adds to."""
        return os.getpid()

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Load a target's files, in place of any model loaded before."""

    @abstractmethod
    def call(self, entry: str, inputs: Arrays) -> Answer: ...

    def keep_for_trials(self) -> bool:
        """Hold on to the loaded model's weights. False where a new runtime would load the next model as fast."""
        return False

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Description:
    """What `coldchain inspect` shows of a converted model."""

    signatures: dict[str, Signature]
    ops: dict[str, int]  # how often each occurs
    weight_bytes: dict[str, int]  # by stored type


@dataclass(frozen=True)
class WarehouseImport:
    """How BigQuery imports a format."""

    model_type: str
    foreign_ops: str  # a pattern for the ops that it does not run
    limits_memory: bool = False


class Format(ABC, Generic[T]):
    name: ClassVar[str]
    title: ClassVar[str]
    main_file: ClassVar[str]
    stands_for_folder: ClassVar[tuple[str, ...]] = ()  # files that people name when they mean the whole model
    warehouse: ClassVar[WarehouseImport | None] = None
    modes: ClassVar[dict[str, int]]  # bits per weight, in the order that `auto` prefers them at equal size
    calibrated_modes: ClassVar[tuple[str, ...]] = ()  # these need examples
    # Each model gets a fresh worker that imports this ahead of time. None if the Runtime starts a process of its own.
    runtime_module: ClassVar[str | None] = None
    plain_modules: ClassVar[tuple[str, ...]] = ()  # that a plain worker will need, and can import while it waits
    is_slow: ClassVar[bool] = False  # several times slower than LiteRT, which then measures its float models
    options: type[T]

    def first_use(self) -> Callable[[], object] | None:
        """What `start` would have to install on this machine, so that a run can do it while it converts."""
        return None

    def check(self, target: T, traced: Traced) -> None:
        """Refuse, before any heavy work, what is sure to fail. Runs in the flow's process."""

    @abstractmethod
    def legalize(self, model: Model, target: T | None = None) -> None:
        """Rewrite an optimized model in place, into the ops that the runtime has and runs fastest.

        Raises `UnsupportedError`, naming every op that is left over. Needs no TensorFlow.
        """

    def cannot_resize(self, target: T) -> str | None:
        """The backend, if any, for which the target must fix every dynamic dimension."""
        return None

    def variant(self, target: T) -> object:
        """All that `legalize` reads of a target, as JSON values. None where it does the same without one."""
        return None

    def integer_only(self, target: T) -> Literal["required", "preferred", "no"]:
        """Whether a calibrated mode is to be written with `Plan.integer_only`."""
        return "no"

    def usable_modes(self, target: T) -> dict[str, int]:
        """Those that the precision search may use for this target."""
        return self.modes

    def relaxations(self, target: T, mode: str) -> Sequence[int]:
        """The levels of `Plan.relaxed` that lessen this mode's error, the cheapest first."""
        return ()

    def noised(self, model: Model, names: Sequence[str]) -> Model:
        """A legalized model with one more input, which adds noise to each of the named layers."""
        from coldchain.quantization import noising, weights

        return noising.noised(model, weights.find(model), weights.TENSORFLOW, names)

    @abstractmethod
    def scheme(self, model: Model, target: T, mode: str) -> Scheme:
        """What a legalized model's weights can be stored as."""

    def probed(self, model: Model, target: T, statistics: Statistics) -> Model:
        """The model whose outputs `statistics` needs, in this format's ops."""
        return statistics.probed()

    def unfuse(self, model: Model) -> None:
        """Rewrite a legalized model in place into TensorFlow's own ops. Only for a format that `is_slow`."""

    def survey(self, model: Model, target: T, plan: Plan, bits: Sequence[int]) -> dict[str, list[Width]]:
        """Each layer's widths among `bits`, and its narrowest. What this rounds stays in the workspace for `write`."""
        from coldchain.quantization.quantizer import quantizing

        with quantizing(model, plan, self.scheme(model, target, plan.mode)) as quantizer:
            return quantizer.survey(bits)

    def writes_with_tensorflow(self, target: T) -> bool:
        return False

    def files_worker(self, target: T, tensorflow_worker: str) -> str:
        """The kind of worker that writes and examines the target's files."""
        return tensorflow_worker if self.writes_with_tensorflow(target) else "plain"

    @abstractmethod
    def write(self, model: Model, target: T, plan: Plan, folder: Path) -> list[Layer]:
        """Write the target's files, the same bytes every time, holding about one tensor in memory.

        Returns the layers that the plan's mode can quantize, kept ones included. It may change the model.
        """

    @abstractmethod
    def runtimes(self, target: T, traced: Traced) -> Sequence[str]:
        """Where the target is validated. The precision search uses the first."""

    @abstractmethod
    def start(self, runtime: str) -> Runtime: ...

    @abstractmethod
    def examine(self, folder: Path, target: T) -> list[Verdict]:
        """Gates that only read the files: they are whole, and their scales and zero points are sane."""

    def most_examples(self, runtime: str, traced: Traced) -> int | None:
        """For a runtime that is too slow to run them all. Never for the first."""
        return None

    def has_limits(self, target: T) -> bool:
        """Whether its devices have narrower numbers or smaller tensors than the runtime that it is validated in."""
        return False

    def examine_limits(self, folder: Path, calls: Sequence[Example]) -> list[Verdict]:
        """The gates for those limits, on files that are known to run."""
        return []

    def largest_tensors(self, folder: Path, model: Model, inputs: Arrays) -> list[tuple[str, int]]:
        """Descriptions and bytes of the largest tensors alive at the peak, found without running the model."""
        from coldchain.graph import liveness

        return liveness.largest_tensors(liveness.entry_for(model, inputs), inputs)

    @abstractmethod
    def oldest_runtime(self, folder: Path) -> str:
        """Such as "TensorFlow.js 4.2"."""

    @abstractmethod
    def snippets(self, usage: Usage) -> list[Snippet]:
        """Code that loads and calls a published target, and runs as it is copied."""

    def files_at(self, path: Path) -> dict[str, Path]:
        """The files of the model at a path, as `describe` names them. Empty if it is not in this format."""
        folder = path if path.is_dir() else path.parent
        mains = [folder / name for name in self.stands_for_folder]
        found = any(map(Path.exists, mains)) if path.is_dir() else path in mains
        return {file.name: file for file in folder.iterdir()} if found else {}

    def listed_in(self, main_file: bytes) -> list[str]:
        """The other files, if the main one names them."""
        return []

    @abstractmethod
    def describe(self, folder: Path) -> Description:
        """Works on any model in this format, not only ours."""
