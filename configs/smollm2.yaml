# A language model that generates. `prompt` fills the cache, and `step` adds one token to it.
name: smollm2
source:
  checkpoint: hf://HuggingFaceTB/SmolLM2-135M/model.safetensors
  model: ../examples/smollm2/model.py:step
entry_points:
  prompt:
    model: ../examples/smollm2/model.py:prompt
    inputs:
      tokens: {shape: [1, length], dtype: int32}
    examples: ../examples/smollm2/generation.py:prompts
  step:
    inputs:
      tokens: {shape: [1, 1], dtype: int32}
      start: {shape: [], dtype: int32}
      keys: {shape: [30, 1, 512, 3, 64]}
      values: {shape: [30, 1, 512, 3, 64]}
    examples: ../examples/smollm2/generation.py:steps
state: {keys: new_keys, values: new_values}
constraints: [length <= 512]
targets:
  phone: {format: tflite}
  web: {format: tfjs, backends: [wasm]}
publish:
  to: ../out/releases
