# A small Flax classifier in all three formats. Train it first: python examples/digits/train.py
name: digits
source:
  checkpoint: ../out/digits/checkpoint.msgpack
  model: ../examples/digits/model.py:DigitsCNN
inputs:
  image: {shape: [batch, 8, 8, 1], dtype: float32}
examples: ../out/digits/examples.npz
labels: digit
targets:
  web: {format: tfjs, quantize: uint8, min_accuracy: 0.95}
  phone: {format: tflite, quantize: dynamic, min_accuracy: 0.95}
  server: {format: saved_model}
publish:
  to: ../out/releases
