"""SavedModels and Keras files. Importing this package does not import TensorFlow."""

from coldchain.sources.tensorflow.frontends import KerasFrontend, SavedModelFrontend

__all__ = ["KerasFrontend", "SavedModelFrontend"]
