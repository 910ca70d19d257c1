"""Which files make up a source: one step of a manager's folder, an index with its shards, or all that is there."""

import json
import re
from decimal import Decimal
from pathlib import PurePosixPath

from coldchain.core.errors import ColdchainError
from coldchain.sources.checkpoints.formats import HEAD_BYTES, INDEX_SUFFIX, format_of, holds_weights
from coldchain.sources.listing import Entry

COMMITTED = "commit_success.txt"
STEP_METADATA = "_CHECKPOINT_METADATA"
TEMPORARY = ".orbax-checkpoint-tmp"
WHOLE_FOLDERS = {"_METADATA", STEP_METADATA, COMMITTED, "manifest.ocdbt", "saved_model.pb", "saved_model.pbtxt"}
WHOLE_FOLDERS |= {"model.weights.h5", "model.weights.json"}  # of Keras
# Flax takes any prefix and any number. Where the prefix does not say that it is a step, resnet50 or lr_0.1 is none.
STEP = re.compile(r"(?P<series>[^.]*[_-]|)(?P<number>\d+)")
NAMED_STEP = re.compile(
    r"(?P<series>[^.]*(checkpoint|ckpt|step|epoch|iter)s?(_|-|))(?P<number>-?\d+(\.\d+)?(e[-+]?\d+)?)", re.IGNORECASE
)
# What `save_pretrained` writes, in the order in which the Flax classes of transformers look for it.
PRETRAINED = ("flax_model.msgpack", "flax_model.msgpack.index.json", "model.safetensors", f"model{INDEX_SUFFIX}")
TRAINING_STATE = re.compile(r"optimi[sz]er|opt_?state|scheduler|rng", re.IGNORECASE)
NAMED_AS_WEIGHTS = re.compile(r"model|weight|param|variable|final|checkpoint|ckpt", re.IGNORECASE)


def choose(root: Entry, step: int | None) -> Entry:
    """The file or folder, at or within `root`, that holds the model."""
    children = root.children() if root.is_folder else {}
    if step is None and (final := _final_weights(root, children)):
        return final
    steps = {} if WHOLE_FOLDERS & children.keys() else _steps(root, children)
    if steps:
        return choose(_finished_step(root, steps, step), None)
    if step is not None and _step_number(root.name) != step:
        raise ColdchainError(f"source.step is {step}, but {root.name} is not a folder of steps. Remove source.step.")
    if TEMPORARY in root.name or (STEP_METADATA in children and not _is_finished(root, [])):
        raise ColdchainError(f"The checkpoint {root.name} is unfinished. Wait until it is written, or take another.")
    if children and all(TEMPORARY in name for name in children):
        raise ColdchainError(f"{root.name} holds no finished checkpoint yet. Wait until one is written.")
    if WHOLE_FOLDERS & children.keys() or ("checkpoint" in children and not children["checkpoint"].is_folder):
        return root
    return _lone_checkpoint(root, children) or root


def files_of(chosen: Entry) -> dict[str, Entry]:
    """By paths that all start with the same name, so that they can be laid out again."""
    if chosen.is_folder or not chosen.name.endswith(".json"):
        return chosen.files()
    text = chosen.read()
    if format_of(text[:HEAD_BYTES]) != "index":
        return chosen.files()
    files = {f"shards/model{INDEX_SUFFIX}": chosen}
    for shard in sorted(set(weight_map(text, chosen.name).values())):
        try:
            files[f"shards/{shard}"] = chosen.sibling(shard)
        except FileNotFoundError:
            raise ColdchainError(f"{chosen.name} lists {shard}, which is missing. Put it beside the index.") from None
    return files


def weight_map(text: bytes, name: str) -> dict[str, str]:
    """The shard that holds each tensor."""
    try:
        places: dict[str, str] = json.loads(text)["weight_map"]
        shards = [PurePosixPath(shard) for shard in places.values()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ColdchainError(f"The index {name} is truncated or damaged ({error}). Save or copy it again.") from error
    if outside := [shard for shard in shards if shard.is_absolute() or ".." in shard.parts]:
        raise ColdchainError(f"The index {name} points outside its folder, at {outside[0]}. Put the shards beside it.")
    return places


def _as_step(name: str) -> re.Match[str] | None:
    return NAMED_STEP.fullmatch(name) or STEP.fullmatch(name)


def _step_number(name: str) -> Decimal | None:
    return Decimal(match["number"]) if (match := _as_step(name)) else None


def _final_weights(root: Entry, children: dict[str, Entry]) -> Entry | None:
    """A trainer saves its result beside the steps that led to it."""
    steps = [entry for name, entry in children.items() if _step_number(name) is not None]
    if not steps or WHOLE_FOLDERS & children.keys():
        return None
    in_a_step = steps[-1].children() if steps[-1].is_folder else {}

    def may_be_weights(name: str) -> bool:
        """Examples and statistics are saved as npz too, and a trainer's settings as a pickle."""
        if name.endswith((".safetensors", ".msgpack", ".eqx", INDEX_SUFFIX, "config.json")) or NAMED_AS_WEIGHTS.search(
            name
        ):
            return True
        return name.endswith(".npz") and name in in_a_step

    beside = {
        name: entry
        for name, entry in children.items()
        if _step_number(name) is None and not TRAINING_STATE.search(name) and may_be_weights(name)
    }
    found = _lone_checkpoint(root, beside)
    return None if found is None or format_of(found.read(HEAD_BYTES)) == "pickle" else found


def _steps(root: Entry, children: dict[str, Entry]) -> dict[Decimal, Entry]:
    numbered = {name: number for name in children if (number := _step_number(name)) is not None}
    series = {match["series"]: name for name in numbered if (match := _as_step(name))}
    if len(series) > 1:
        raise ColdchainError(
            f"{root.name} holds several series of checkpoints: {', '.join(series.values())}. "
            "Point source.checkpoint at the one to release."
        )
    return {numbered[name]: children[name] for name in sorted(numbered, key=numbered.__getitem__, reverse=True)}


def _finished_step(root: Entry, steps: dict[Decimal, Entry], wanted: int | None) -> Entry:
    for number, entry in steps.items():
        if wanted in (None, number) and _is_finished(entry, [steps[other] for other in steps if other < number]):
            return entry
    if wanted is None:
        raise ColdchainError(f"{root.name} holds no finished checkpoint yet. Wait until one is written.")
    state = "unfinished" if wanted in steps else "not there"
    others = ", ".join(str(number) for number in sorted(steps)[-20:] if number != wanted) or "none"
    raise ColdchainError(f"Step {wanted} of {root.name} is {state}. Set source.step to one of its others: {others}.")


def _is_finished(step: Entry, earlier: list[Entry]) -> bool:
    """Orbax ends a step with a commit file. Older versions did so only in buckets, and renamed a folder elsewhere."""
    if not step.is_folder:
        return step.size != 0
    children = step.children()
    if COMMITTED in children:
        return True
    files = step.files()
    if not files or any(TEMPORARY in name or name.endswith(COMMITTED) for name in files):
        return False
    if any(other.is_folder and COMMITTED in other.children() for other in earlier):
        return False
    if STEP_METADATA not in children:
        return True
    return bool(re.search(rb'"commit_timestamp_nsecs":\s*\d', children[STEP_METADATA].read()))


def _lone_checkpoint(root: Entry, children: dict[str, Entry]) -> Entry | None:
    files = {name: entry for name, entry in children.items() if not entry.is_folder and not name.startswith(".")}
    found = [name for name in PRETRAINED if name in files and "config.json" in files][:1]
    found = found or [name for name in files if name.endswith((INDEX_SUFFIX, PRETRAINED[1], ".eqx"))]
    if not found:
        heads = {name: entry.read(HEAD_BYTES) for name, entry in files.items()}
        found = [name for name, head in heads.items() if holds_weights(head)]
        found = found or [name for name, head in heads.items() if format_of(head) == "pickle"][:1]
    if len(found) > 1:
        raise ColdchainError(
            f"{root.name} holds several checkpoints: {', '.join(found[:20])}. Point source.checkpoint at one of them."
        )
    return files[found[0]] if found else None
