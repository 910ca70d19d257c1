"""A TensorFlow source is converted when it is first seen. Its digest is that of the result."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from coldchain.config.schema import Config
from coldchain.core import progress, versions
from coldchain.core.errors import UnsupportedError
from coldchain.core.records import Record, Reference, Snapshot, StoredModel, Traced, digest_of
from coldchain.sources import fetching, sizes
from coldchain.sources.base import Frontend
from coldchain.sources.tensorflow import binding
from coldchain.store.cache import remember

if TYPE_CHECKING:
    from coldchain.graph.ir import Model
    from coldchain.sources.tensorflow.opened import OpenedSource


class Conversion(Record):
    model: StoredModel
    bindings: dict[str, binding.Binding]
    weight_bytes: dict[str, int]  # by type
    ops: dict[str, int]

    @property
    def unread(self) -> str:
        return " ".join(dict.fromkeys(reason for bound in self.bindings.values() for reason in bound.unread))


_still_open: dict[str, OpenedSource] = {}  # from converting, until it has answered


class TensorFlowFrontend(Frontend):
    stays_open: ClassVar[bool] = False  # whether it is done with its files once it is converted

    @abstractmethod
    def open(self, path: Path, request: binding.Request) -> OpenedSource: ...

    def trace(self, config: Config, snapshot: Snapshot) -> Traced:
        from coldchain.sources.examples import collect

        conversion = self.conversion(binding.request_of(config), snapshot)
        others = [name for name, target in config.targets.items() if target.format != "saved_model"]
        if conversion.unread and others:
            raise UnsupportedError(
                f"{conversion.unread} Without that, only saved_model can be released, not {', '.join(others)}."
            )
        kept = {name: new for bound in conversion.bindings.values() for name, new in bound.state.items()}
        config = config.model_copy(update={"state": kept | config.state})
        signatures = {
            name: binding.name_dimensions(config, name, bound.signature) for name, bound in conversion.bindings.items()
        }
        sizes.require_known(
            config.constraints, [sizes.dimensions(each.inputs.values()) for each in signatures.values()]
        )
        needed = (
            need.in_words_of(signatures[name]) for name, each in conversion.bindings.items() for need in each.needs
        )
        inferred = [constraint for constraint in needed if not re.fullmatch(r"(\w+) == \1", constraint)]
        config = config.model_copy(update={"constraints": list(dict.fromkeys([*config.constraints, *inferred]))})
        return Traced(
            digest=digest_of(conversion.model, conversion.bindings, signatures, config.constraints),
            signatures=signatures,
            examples=collect(config, signatures),
            weight_bytes=sum(conversion.weight_bytes.values()),
            constraints=config.constraints,
        )

    def convert(self, config: Config, snapshot: Snapshot, traced: Traced) -> Model:
        from coldchain.graph import storage
        from coldchain.sources import guarding

        conversion = self.conversion(binding.request_of(config), snapshot)
        model = storage.load(conversion.model)
        for name, graph in model.entries.items():
            # The other words are guesses from the examples, on which the conversion does not rest.
            stated = sizes.dimensions(conversion.bindings[name].signature.inputs.values())
            guarding.guard(graph, traced.signatures[name].inputs, config.constraints, tied=stated)
        return model

    def reference(self, config: Config, snapshot: Snapshot, traced: Traced) -> Reference:
        from coldchain.sources.tensorflow import reference

        request = binding.request_of(config)
        bindings = self.conversion(request, snapshot).bindings
        with fetching.opened(snapshot) as path:
            source = _still_open.pop(snapshot.fingerprint, None) or self.open(path, request)
            return reference.reference(source, bindings, traced)

    def text_scopes(self, config: Config, snapshot: Snapshot) -> list[str]:
        from coldchain.sources.tensorflow import cutting

        return cutting.text_scopes(self.model(config, snapshot))

    def model(self, config: Config, snapshot: Snapshot) -> Model:
        from coldchain.graph import storage

        return storage.load(self.conversion(binding.request_of(config), snapshot).model)

    def conversion(self, request: binding.Request, snapshot: Snapshot) -> Conversion:
        def convert() -> Conversion:
            from coldchain.graph import storage
            from coldchain.sources.tensorflow import converting

            progress.say("reading the graph")
            _still_open.clear()
            with fetching.opened(snapshot) as path:
                model, bindings = converting.convert(source := self.open(path, request), request)
            _still_open.update({snapshot.fingerprint: source} if self.stays_open else {})
            return Conversion(
                model=storage.save(model),
                bindings=bindings,
                weight_bytes=converting.weight_bytes(model),
                ops=Counter(node.op for node in model.all_nodes()),
            )

        return remember(
            (type(self).__name__, snapshot.fingerprint, request, versions.fingerprint()), Conversion, convert
        )


class SavedModelFrontend(TensorFlowFrontend):
    worker = "tensorflow"

    def open(self, path: Path, request: binding.Request) -> OpenedSource:
        from coldchain.sources.tensorflow.saved_models import OpenedSavedModel

        return OpenedSavedModel(path)


class KerasFrontend(TensorFlowFrontend):
    worker = "keras"
    stays_open = True

    def open(self, path: Path, request: binding.Request) -> OpenedSource:
        from coldchain.sources.tensorflow.keras_models import OpenedKerasModel

        return OpenedKerasModel(path)


class GraphDefFrontend(TensorFlowFrontend):
    worker = "tensorflow"

    def open(self, path: Path, request: binding.Request) -> OpenedSource:
        from coldchain.sources.tensorflow.frozen_graphs import OpenedGraphDef

        return OpenedGraphDef(path, request)
