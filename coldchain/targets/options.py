"""The options that targets of every format share."""

from pydantic import Field

from coldchain.core.options import Options
from coldchain.core.values import Ratio, Seconds, Size


class Target(Options):
    format: str
    quantize: str = "none"
    max_error: Ratio | None = Field(None, gt=0)
    """Largest error, relative to what an output varies by. Default: 1e-4 unquantized, 1e-2 for 16 bits, 5e-2 for 8."""
    max_kl: Ratio | None = Field(None, gt=0)
    """Largest mean KL divergence from the source, in nats, over rows of logits or probabilities."""
    mixed_precision: bool = True
    """When `quantize` misses its budget, keep the layers at fault at higher precision."""
    max_memory: Size | None = Field(None, gt=0)
    """Most resident memory that loading and running the model may add, such as `250MB`."""
    max_size: Size | None = Field(None, gt=0)
    """Largest total size of the target's files, such as `20MB`."""
    max_latency: Seconds | None = Field(None, gt=0)
    """Longest time for one call on the validating machine, in seconds, or with a unit such as `50ms`."""
    min_agreement: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is the source model's."""
    min_accuracy: Ratio | None = Field(None, ge=0, le=1)
    """Least share of rows whose top class is their label. Needs `labels`."""


class WarehouseTarget(Target):
    """A target in a format that BigQuery can import."""

    bigquery: str | None = None
    """Also import the model into BigQuery as `project.dataset.model`. Needs a `gs://` destination."""
