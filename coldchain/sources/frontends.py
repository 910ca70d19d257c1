"""The frontend for each kind of source."""

from coldchain.config.schema import Source
from coldchain.sources.base import Frontend


def frontend_for(source: Source) -> Frontend:
    if source.saved_model or source.keras:
        from coldchain.sources.tensorflow import KerasFrontend, SavedModelFrontend

        return SavedModelFrontend() if source.saved_model else KerasFrontend()
    from coldchain.sources.jax import JaxFrontend

    return JaxFrontend()
