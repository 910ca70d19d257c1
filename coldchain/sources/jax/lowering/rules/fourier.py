"""Fourier transforms, in the form that TensorFlow sources get too."""

from jax import lax

from coldchain.graph import ops
from coldchain.graph.decompositions import fourier
from coldchain.sources.jax.lowering import dtypes
from coldchain.sources.jax.lowering.dtypes import Lowered
from coldchain.sources.jax.lowering.interpreter import Rule, Site
from coldchain.sources.jax.lowering.rules.base import Shape


def _fft(site: Site, x: Lowered, *, fft_type: lax.FftType, fft_lengths: Shape) -> Lowered:
    lengths, result = site.sizes(fft_lengths), site.sizes(site.result.shape)
    if fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT):
        parts = fourier.inverse(fourier.Parts(*x), lengths, real=fft_type == lax.FftType.IRFFT)
    else:
        parts = fourier.forward((x,) if fft_type == lax.FftType.RFFT else fourier.Parts(*x), lengths)
    return dtypes.joined([ops.reshape(part, result) for part in parts])


COMPLEX: dict[str, Rule] = {"fft": _fft}
