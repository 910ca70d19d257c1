"""The config's types. After loading, every local path in it is absolute."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    create_model,
)

from coldchain.core.options import Options
from coldchain.core.records import Meaning
from coldchain.core.values import (
    UNNAMED,
    CodeReference,
    Cron,
    Dimension,
    Factor,
    FolderName,
    Location,
    Ratio,
    Seconds,
    TimeZone,
)
from coldchain.targets.options import Target

Stage = Literal["fetch", "convert", "freeze", "optimize", "quantize", "validate", "publish"]
STAGES: tuple[Stage, ...] = get_args(Stage)
LONGEST_DELAY = 600

DType = Literal[
    "float32", "float64", "float16", "bfloat16", "int32", "int64", "int16", "int8",
    "uint8", "uint16", "uint32", "uint64", "bool", "complex64", "string",
]  # fmt: skip


class Source(Options):
    checkpoint: Location | None = None
    """A path or fsspec URL: Orbax, Flax msgpack, safetensors or npz. Omit it for a function without weights."""
    model: CodeReference | None = None
    """`FILE.py:NAME` or `package.module:NAME`: a function, a Linen or NNX module or class, or a factory."""
    args: dict[str, Any] | None = None
    """Keyword arguments for a module class or a factory."""
    method: str | None = None
    """The module's method to call, in place of `__call__`."""
    call_args: dict[str, Any] = {}
    """Keyword arguments for each call, such as `{train: false}`."""
    step: int | None = Field(None, ge=0)
    """The step to take from a folder of checkpoints. Default: the highest finished one."""
    select: str | None = None
    """The subtree of the checkpoint that holds the weights, such as `ema/params`."""
    saved_model: Location | None = None
    """A TensorFlow SavedModel, in place of `checkpoint` and `model`."""
    signatures: list[str] | None = Field(None, min_length=1)
    """The SavedModel's signatures to release. Default: `serving_default`, or its only one."""
    keras: Location | None = None
    """A `.keras` or `.h5` file, or a keras-hub preset's folder, in place of `checkpoint` and `model`."""
    graph_def: Location | None = None
    """A frozen `.pb` graph, in place of `checkpoint` and `model`. `inputs` and `outputs` may name any tensor."""
    after: list[str] | None = Field(None, min_length=1)
    """Layers, name scopes or ops of a TensorFlow source to leave out. Their results become the release's inputs."""
    jax_export: Location | None = None
    """A file that `jax.export` serialized, in place of `checkpoint` and `model`."""

    @property
    def url(self) -> str | None:
        return self.checkpoint or self.saved_model or self.keras or self.graph_def or self.jax_export

    @property
    def is_tensorflow(self) -> bool:
        return bool(self.saved_model or self.keras or self.graph_def)


def _type_name(given: object) -> str:
    """From Python, a NumPy or JAX type stands for its name."""
    return str(getattr(given, "__name__", given)).lower()


class Input(Options):
    shape: list[Dimension]
    """The size of each axis. A word is a dynamic dimension: axes with the same word have the same size."""
    dtype: Annotated[DType, BeforeValidator(_type_name)] = "float32"
    """The type of its elements."""


def _input_or_group(given: Any) -> Any:
    members = given if isinstance(given, dict) else {}
    nested = {key for key, member in members.items() if isinstance(member, dict | Input)}
    if nested and not {"shape", "dtype"} & (members.keys() - nested):
        return _group().validate_python(given)
    return Input.model_validate(given)


@cache
def _group() -> TypeAdapter[dict[str, Any]]:
    return TypeAdapter(dict[InputName, Annotated[Any, PlainValidator(_input_or_group)]])


def _leaves(inputs: dict[str, Any]) -> Iterator[Input]:
    for member in inputs.values():
        yield from [member] if isinstance(member, Input) else _leaves(member)


def _with_named_dimensions(inputs: dict[str, Any]) -> dict[str, Any]:
    """Each `null` or -1 gets a word of its own: sharing one would claim that two axes are always equal."""
    taken = {size for leaf in _leaves(inputs) for size in leaf.shape}

    def word_for(name: str, axis: int) -> str:
        word = re.sub(r"^(?![A-Za-z])", "in_", re.sub(r"\W", "_", f"{name}_dim{axis}", flags=re.ASCII))
        while word in taken:
            word += "_"
        taken.add(word)
        return word

    def named(name: str, member: Any) -> Any:
        if not isinstance(member, Input):
            return {key: named(f"{name}_{key}", inner) for key, inner in member.items()}
        shape = [word_for(name, axis) if size == UNNAMED else size for axis, size in enumerate(member.shape)]
        return member.model_copy(update={"shape": shape})

    return {name: named(name, member) for name, member in inputs.items()}


def _dumped(value: Any) -> Any:
    """By each value's own class, which pydantic may not have built yet in a process that unpickled the config."""
    if isinstance(value, dict):
        return {key: _dumped(member) for key, member in value.items()}
    return value.model_dump() if isinstance(value, Options) else value


InputName = Annotated[str, Field(min_length=1)]
Inputs = Annotated[
    dict[InputName, Annotated[Any, PlainValidator(_input_or_group), PlainSerializer(_dumped)]],
    AfterValidator(_with_named_dimensions),
]
"""Mappings at any depth, with `Input`s at the leaves."""


class Images(Options):
    images: Location
    """A folder of images."""
    resize: Literal["crop", "stretch"] = "crop"
    """How an image is brought to the input's size: scale the short side and crop the middle, or stretch."""
    scale: Factor = 1 / 255
    """Pixels from 0 to 255 are multiplied by this."""
    mean: list[Factor] = Field([0.0], min_length=1)
    """Then subtracted: one value, or one per channel."""
    std: list[Annotated[Factor, Field(gt=0)]] = Field([1.0], min_length=1)
    """Then divided by: one value, or one per channel."""


def _file_or_images(given: Any) -> str | Images:
    return given if isinstance(given, str) and given else Images.model_validate(given)


def _renaming(given: Any) -> Any:
    """A list of outputs keeps their names."""
    names = [given] if isinstance(given, str) else given
    is_list_of_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return {name: name for name in names} if is_list_of_names else given


Examples = Annotated[
    str | Images, PlainValidator(_file_or_images, json_schema_input_type=str | Images), PlainSerializer(_dumped)
]
Outputs = Annotated[
    dict[str, str],
    Field(min_length=1),
    BeforeValidator(_renaming, json_schema_input_type=dict[str, str] | list[str]),
]


class EntryPoint(Options):
    model: CodeReference | None = None
    """The function to call. Default: `source.model`."""
    method: str | None = None
    """The module's method to call. Default: `source.method`."""
    call_args: dict[str, Any] | None = None
    """Keyword arguments for each call. Default: `source.call_args`."""
    inputs: Inputs = {}
    """The inputs, in the order that the model takes them."""
    outputs: Outputs | None = None
    """The outputs to keep, as `new name: the model's name`, or a list of names. Default: all."""
    examples: list[Examples] = []
    """`.npz` or `.npy` files, folders of images, or `FILE.py:NAME` functions that yield examples."""
    labels: str | None = None
    """The array in the examples that holds each row's class. Accuracy is then measured."""


class Publish(Options):
    to: Location
    """A path or fsspec URL. Releases go to `<to>/<name>/`."""
    approval: Literal["auto", "manual"] = "auto"
    """With `manual`, every new release is uploaded and waits for `coldchain promote`."""
    max_accuracy_drop: Ratio | None = Field(None, ge=0, le=1)
    """With `labels`, how far accuracy may fall below the live release's. Default: 0.02, or more with few examples."""


class Schedule(Options):
    cron: Cron
    """When `coldchain serve` runs this config: minute, hour, day, month and weekday, or a word such as `@daily`."""
    timezone: TimeZone = "UTC"
    """An IANA time zone, such as `Europe/Paris`."""


class RetryPolicy(Options):
    """What is left out takes the stage's default."""

    retries: int | None = Field(None, ge=0, le=50)
    """Further attempts after a failure that may pass. 0 means one attempt."""
    retry_delay: Seconds | None = Field(None, ge=0)
    """Seconds before the first retry. It doubles each time, with jitter."""
    timeout: Seconds | None = Field(None, gt=0)
    """Seconds that one attempt may take before its worker is killed."""

    def with_choices(self, chosen: "RetryPolicy | None") -> Self:
        return self.model_copy(update=chosen.model_dump(exclude_none=True)) if chosen else self

    @property
    def delays(self) -> list[float]:
        return [min((self.retry_delay or 0) * 2**retry, LONGEST_DELAY) for retry in range(self.retries or 0)]


def target_options() -> dict[str, type[Target]]:
    from coldchain.targets.registry import FORMATS  # the formats' packages import this one

    return {name: format.options for name, format in FORMATS.items()}


def _target(given: Any) -> Target:
    if isinstance(given, Target):
        return given
    format = given.get("format") if isinstance(given, dict) else None
    return (target_options().get(str(format).lower()) or _target_of_any_format()).model_validate(given)


@cache
def _target_of_any_format() -> type[Target]:
    """Takes every format's options, so that a target whose format is wrong still has the rest checked."""
    options = target_options()
    fields: dict[str, Any] = {"format": (Literal[tuple(options)], ...), "quantize": (str, "none")}
    return create_model("Target", __base__=tuple(options.values()), **fields)


class Config(Options):
    name: FolderName
    """The model's name, and its folder under `publish.to`."""
    source: Source
    """Where the model comes from."""
    inputs: Inputs = {}
    """The inputs by name, in the order that the model takes them. They may nest. A SavedModel brings its own."""
    outputs: Outputs | None = None
    """The outputs to keep, as `new name: the model's name`, or a list of names. Default: all."""
    examples: list[Examples] = []
    """`.npz` or `.npy` files, folders of images, or `FILE.py:NAME` functions that yield examples."""
    labels: str | None = None
    """The array in the examples that holds each row's class. Accuracy is then measured."""
    meanings: dict[str, Meaning] = {}
    """What outputs are, by name: `logits`, `probabilities`, `ids`, `embedding` or `values`. Default: inferred."""
    state: dict[str, str] = {}
    """Inputs that an output feeds on the next call, as `input: output`. Examples can leave them out."""
    entry_points: dict[str, EntryPoint] = {}
    """More signatures over the same weights, by name."""
    constraints: list[str] = []
    """What the model assumes of dynamic dimensions, such as `length <= 512` or `mod(height, 8) == 0`."""
    assets: list[Location] = []
    """Files or folders that the app needs too, such as a tokenizer, by path or URL. They go to `<id>/assets/`."""
    targets: dict[FolderName, Annotated[Target, PlainValidator(_target), PlainSerializer(_dumped)]] = Field(
        min_length=1
    )
    """What to release, under any names. Each becomes a folder of the release."""
    publish: Publish | None = None
    """Where releases go. Only `--no-publish` works without it."""
    schedule: Schedule | None = None
    """When a deployment runs."""
    stages: dict[Stage, RetryPolicy] = {}
    """Retries and timeouts for `fetch`, `convert`, `freeze`, `optimize`, `quantize`, `validate` and `publish`."""

    @property
    def entries(self) -> dict[str, EntryPoint]:
        """Every entry point. The top-level `inputs` are `serving_default`."""
        default = EntryPoint(inputs=self.inputs, outputs=self.outputs, examples=self.examples, labels=self.labels)
        has_default = self.inputs or self.examples or not self.entry_points
        return ({"serving_default": default} if has_default else {}) | self.entry_points


def sections() -> dict[str, type[Options]]:
    """Every mapping of options, by where it stands in a config."""
    return {
        "the top level": Config,
        "`source`": Source,
        "`inputs.NAME`": Input,
        "an image folder in `examples`": Images,
        "`entry_points.NAME`": EntryPoint,
        **{f"a `{name}` target": options for name, options in target_options().items()},
        "`publish`": Publish,
        "`schedule`": Schedule,
        "`stages.STAGE`": RetryPolicy,
    }
