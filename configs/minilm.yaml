# Sentence embeddings, for any number of sentences of any length.
name: minilm
source:
  checkpoint: hf://sentence-transformers/all-MiniLM-L6-v2/model.safetensors
  model: ../examples/minilm/model.py:embed
inputs:
  input_ids: {shape: [batch, length], dtype: int32}
  attention_mask: {shape: [batch, length], dtype: int32}
constraints: [length <= 512]
examples: ../examples/minilm/sentences.py:batches
targets:
  web: {format: tfjs, quantize: uint8}
  # A one-word sentence has a third more error than any of the examples, so the budget leaves it room under 5%.
  phone: {format: tflite, quantize: dynamic, max_error: 0.035}
  server: {format: saved_model}
publish:
  to: ../out/releases
