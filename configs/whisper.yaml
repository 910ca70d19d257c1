# Speech to text. `listen` gives the part of the state that `step` only reads. The examples need espeak-ng.
name: whisper
source:
  checkpoint: hf://openai/whisper-tiny/model.safetensors
  model: ../examples/whisper/model.py:step
entry_points:
  listen:
    model: ../examples/whisper/model.py:listen
    inputs:
      features: {shape: [1, 3000, 80]}
    examples: ../examples/whisper/speech.py:recordings
  step:
    inputs:
      tokens: {shape: [1, 1], dtype: int32}
      start: {shape: [], dtype: int32}
      cache:
        keys: {shape: [4, 1, 224, 6, 64]}
        values: {shape: [4, 1, 224, 6, 64]}
      audio:
        keys: {shape: [4, 1, 1500, 6, 64]}
        values: {shape: [4, 1, 1500, 6, 64]}
    examples: ../examples/whisper/speech.py:transcripts
state: {cache: new, audio: heard}
targets:
  everywhere: {format: tflite, backends: [cpu, browser]}
publish:
  to: ../out/releases
