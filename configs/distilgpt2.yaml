# A language model with a key-value cache. One signature reads a whole prompt, or one more token.
name: distilgpt2
source:
  checkpoint: hf://distilbert/distilgpt2/model.safetensors
  model: ../examples/distilgpt2/model.py:step
inputs:
  tokens: {shape: [1, length], dtype: int32}
  start: {shape: [], dtype: int32}
  cache:
    keys: {shape: [6, 1, 64, 12, 64], dtype: float32}
    values: {shape: [6, 1, 64, 12, 64], dtype: float32}
constraints: [length <= 64]
examples: ../examples/distilgpt2/decoding.py:examples
targets:
  web: {format: tfjs}
  phone: {format: tflite}
  server: {format: saved_model}
publish:
  to: ../out/releases
