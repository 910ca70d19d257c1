# The same classifier at a quarter of the size. `int8` calibrates on the examples.
name: resnet18-8bit
source:
  checkpoint: hf://timm/resnet18.a1_in1k/model.safetensors
  model: ../examples/resnet18/model.py:classify
inputs:
  image: {shape: [1, 224, 224, 3], dtype: float32}
examples: ../examples/resnet18/photos.py:crops
targets:
  web: {format: tfjs, quantize: uint8}
  phone: {format: tflite, quantize: int8}
publish:
  to: ../out/releases
