"""Our graph to TensorFlow and back, for freezing and Grappler."""
