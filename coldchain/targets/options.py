"""The options that targets of every format share."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from coldchain.core.options import Options
from coldchain.core.values import Ratio, Seconds, Size


class Target(Options):
    format: str
    quantize: str = "none"
    sizes: dict[str, PositiveInt] = {}
    """Fix dynamic dimensions for this target alone, as in `{batch: 1, length: 128}`."""
    max_error: Ratio | None = Field(None, gt=0)
    """Largest error, relative to what an output varies by. [Default](gates.md#budgets): 1e-4, or 5e-2 at 8 bits."""
    max_kl: Ratio | None = Field(None, gt=0)
    """Largest mean KL divergence from the source, in nats, over rows of logits or probabilities."""
    mixed_precision: bool = True
    """When `quantize` misses its budget, give the layers at fault more bits or float activations."""
    max_memory: Size | None = Field(None, gt=0)
    """Most resident memory that loading and running the model may add, such as `250MB`. For `micro`, the arena."""
    max_size: Size | None = Field(None, gt=0)
    """Largest total size of the target's files, such as `20MB`."""
    max_latency: Seconds | None = Field(None, gt=0)
    """Longest time for one call on the validating machine, in seconds, or with a unit such as `50ms`."""
    min_agreement: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is the source model's."""
    min_accuracy: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is their label. Needs `labels`."""

    @model_validator(mode="after")
    def _fit_needs_a_size(self) -> Self:
        if self.quantize == "fit" and self.max_size is None:
            raise ValueError("`quantize: fit` needs max_size, such as 90MB")
        return self


class WarehouseTarget(Target):
    """A target in a format that BigQuery can import."""

    bigquery: str | None = None
    """Also import the model into BigQuery as `project.dataset.model`. Needs a `gs://` destination."""
