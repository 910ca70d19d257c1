"""The graph of TensorFlow ops that every source becomes and every format is written from."""
