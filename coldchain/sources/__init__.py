"""Where models come from: checkpoints with JAX functions or Flax modules, SavedModels and Keras files."""
