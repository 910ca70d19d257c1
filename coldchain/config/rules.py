"""What must hold between options. The rules read the document, so they also run when some value is invalid."""

import unicodedata
from collections.abc import Iterator

from coldchain.config.document import Keys, Node, Problem
from coldchain.targets import bigquery_names
from coldchain.targets.registry import FORMATS

Findings = Iterator[tuple[Keys, str, Keys | None]]
"""Where, what is wrong, and the key whose absence is the cause."""

_KINDS = ("model", "saved_model", "keras", "graph_def", "jax_export")
_KIND_OF = {
    "checkpoint": "model",
    "args": "model",
    "method": "model",
    "call_args": "model",
    "step": "checkpoint",
    "select": "checkpoint",
    "signatures": "saved_model",
}
_RELEASE_FILES = ("manifest.json", "report.html")


def check(config: Node) -> Iterator[Problem]:
    for rule in (_one_source, _inputs_declared, _distinct_folders, _data_for_targets, _warehouse_reachable):
        for keys, text, lacks in rule(config):
            yield Problem(config.at(keys).place, keys, text, lacks=lacks)


def _one_source(config: Node) -> Findings:
    source = config["source"]
    kinds = [kind for kind in _KINDS if source[kind].given]
    if len(kinds) > 1:
        yield ("source", kinds[1]), f"A source is of one kind. Keep '{kinds[0]}' or '{kinds[1]}'.", None
    elif kinds:
        for option, needed in _KIND_OF.items():
            if source[option].given and not source[needed].given:
                text = f"'{option}' goes with '{needed}', which this source does not have. Remove it."
                yield ("source", option), text, ("source", needed)
        if source["after"].given and kinds[0] in ("model", "jax_export"):
            yield ("source", "after"), "'after' is for TensorFlow sources. Point 'model' at the part to release.", None
        if source["after"].given and config["state"].given:
            yield ("source", "after"), "'after' does not go with 'state'. Save the part to release by itself.", None
    elif isinstance(source.value, dict) and source.mapping.keys() <= {*_KINDS, *_KIND_OF}:
        yield ("source",), "Add 'model' (FILE.py:NAME, which gets the checkpoint), 'saved_model' or 'keras'.", None


def _inputs_declared(config: Node) -> Findings:
    entry_points = config["entry_points"].mapping
    if "serving_default" in entry_points and (config["inputs"].given or config["examples"].given):
        text = "The top-level 'inputs' and 'examples' are 'serving_default' already. Rename this entry point."
        yield ("entry_points", "serving_default"), text, None
    if config["source"]["model"].given:
        for keys, entry in _entries(config):
            if not entry["inputs"].given:
                text = "A JAX model needs 'inputs', such as `inputs: {x: {shape: [batch, 28, 28, 1]}}`."
                yield keys or ("source", "model"), text, (*keys, "inputs")


def _distinct_folders(config: Node) -> Findings:
    taken = {name: name for name in _RELEASE_FILES}
    if config["assets"].given:
        taken["assets"] = "assets"
    for name in config["targets"].mapping:
        on_disk = unicodedata.normalize("NFC", name).casefold()
        if on_disk in taken:
            text = f"The folder '{name}' would collide with '{taken[on_disk]}' in the release. Rename the target."
            yield ("targets", name), text, None
        taken.setdefault(on_disk, name)


def _data_for_targets(config: Node) -> Findings:
    entries = list(_entries(config))
    without_examples = [keys for keys, entry in entries if not entry["examples"].given]
    for keys, entry in entries:
        if entry["labels"].given and keys in without_examples:
            yield (*keys, "labels"), "'labels' names an array in the examples. Add 'examples'.", (*keys, "examples")
    for name, target in config["targets"].mapping.items():
        format, mode = FORMATS.get(target["format"].text.lower()), target["quantize"].text.lower()
        if format and mode in format.calibrated_modes and without_examples:
            lacks = (*without_examples[0], "examples")
            text = f"'{mode}' is calibrated on real inputs. Add '{'.'.join(map(str, lacks))}', or use another mode."
            yield ("targets", name, "quantize"), text, lacks
        if target["min_accuracy"].given and not any(entry["labels"].given for _, entry in entries):
            text = "'min_accuracy' needs 'labels': the name of the array in the examples that holds the classes."
            yield ("targets", name, "min_accuracy"), text, ("labels",)


def _warehouse_reachable(config: Node) -> Findings:
    destination = config["publish"]["to"].text
    taken: dict[str, str] = {}
    for name, target in config["targets"].mapping.items():
        keys, model = ("targets", name, "bigquery"), target["bigquery"].text
        if not model:
            continue
        try:
            bigquery_names.parse(model)
        except ValueError as error:
            yield keys, f"{error}.", None
        if taken.setdefault(model, name) != name:
            yield keys, f"The target '{taken[model]}' goes to the same BigQuery model. Give each its own.", None
        if destination and not destination.startswith(("gs://", "gcs://", "${")):
            text = "BigQuery imports models only from Cloud Storage. Set publish.to to a gs:// URL, or remove this."
            yield keys, text, None


def _entries(config: Node) -> Iterator[tuple[Keys, Node]]:
    """As `Config.entries`."""
    if config["inputs"].given or config["examples"].given or not config["entry_points"].given:
        yield (), config
    for name, entry in config["entry_points"].mapping.items():
        yield ("entry_points", name), entry
