# An ImageNet classifier, straight from PyTorch weights on Hugging Face.
name: resnet18
source:
  checkpoint: hf://timm/resnet18.a1_in1k/model.safetensors
  model: ../examples/resnet18/model.py:classify
inputs:
  image: {shape: [1, 224, 224, 3], dtype: float32}
examples: ../examples/resnet18/photos.py:crops
targets:
  web: {format: tfjs, quantize: float16}
  phone: {format: tflite, quantize: dynamic}
publish:
  to: ../out/releases
