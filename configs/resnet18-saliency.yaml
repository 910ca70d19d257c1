# A `jax.grad` function: the classifier's gradient with respect to its input.
name: resnet18-saliency
source:
  checkpoint: hf://timm/resnet18.a1_in1k/model.safetensors
  model: ../examples/resnet18/model.py:saliency
inputs:
  image: {shape: [1, 224, 224, 3], dtype: float32}
examples: ../examples/resnet18/photos.py:two_crops
# A gradient jumps wherever rounding tips a ReLU or a max-pool. Changing each pixel by its last bit moves JAX's
# own answer by up to 1.2% on these photographs, so the default budget of 1e-4 cannot hold.
targets:
  web: {format: tfjs, max_error: 0.03}
  phone: {format: tflite, max_error: 0.03}
  server: {format: saved_model, max_error: 0.03}
publish:
  to: ../out/releases
