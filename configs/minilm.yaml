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
  phone: {format: tflite, quantize: dynamic}
  server: {format: saved_model}
publish:
  to: ../out/releases
