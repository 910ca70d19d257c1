"""SavedModels, Keras files and frozen graphs. Importing this package does not import TensorFlow."""

from coldchain.sources.tensorflow.after import AfterFrontend
from coldchain.sources.tensorflow.frontends import GraphDefFrontend, KerasFrontend, SavedModelFrontend

__all__ = ["AfterFrontend", "GraphDefFrontend", "KerasFrontend", "SavedModelFrontend"]
