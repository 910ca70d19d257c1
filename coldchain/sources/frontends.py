"""The frontend for each kind of source."""

from coldchain.config.schema import Source
from coldchain.sources.base import Frontend


def frontend_for(source: Source) -> Frontend:
    if source.is_tensorflow:
        from coldchain.sources.tensorflow import AfterFrontend, GraphDefFrontend, KerasFrontend, SavedModelFrontend

        whole = SavedModelFrontend if source.saved_model else KerasFrontend if source.keras else GraphDefFrontend
        return AfterFrontend(whole()) if source.after else whole()
    from coldchain.sources.jax import JaxFrontend

    return JaxFrontend()
