"""Release JAX and TensorFlow models as checked TF.js, TFLite and SavedModel files."""
