# A language model in a sixth of its float32 size: 4 bits, and 8 where they matter most. It scores a text of any length.
name: smollm2-90mb
source:
  checkpoint: hf://HuggingFaceTB/SmolLM2-135M/model.safetensors
  model: ../examples/smollm2/model.py:score
inputs:
  tokens: {shape: [1, length], dtype: int32}
constraints: [length <= 512]
examples: ../examples/smollm2/texts.py:examples
targets:
  phone: {format: tflite, quantize: fit, max_size: 90MB, max_kl: 0.06}
publish:
  to: ../out/releases
