# A `jax.grad` function: the classifier's gradient with respect to its input.
name: resnet18-saliency
source:
  checkpoint: hf://timm/resnet18.a1_in1k/model.safetensors
  model: ../examples/resnet18/model.py:saliency
inputs:
  image: {shape: [1, 224, 224, 3], dtype: float32}
examples: ../examples/resnet18/photos.py:two_crops
targets:
  web: {format: tfjs}
  phone: {format: tflite}
  server: {format: saved_model}
publish:
  to: ../out/releases
