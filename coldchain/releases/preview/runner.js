// One run of the preview page, in a frame of its own: a failed call can leave a wasm module broken for good.
"use strict";

const TIMING = { calls: 10, milliseconds: 2000 };

function script(src) {
  return new Promise((onload, onerror) => document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror })));
}

/** Each starts a runtime, and gives its name and how to load a model into a function from inputs to outputs. */
const RUNTIMES = {
  async tfjs({ backend, folder, entry }) {
    for (const part of new Set(["core", "converter", "backend-cpu", `backend-${backend}`])) await script(`../tfjs/tfjs-${part}/index.js`);
    await script("../scripts/session.cjs");
    tf.wasm?.setWasmPaths("../tfjs/tfjs-backend-wasm/");
    if (!(await tf.setBackend(backend).catch(() => false))) throw new Error(`This browser cannot start the ${backend} backend.`);
    const files = (await (await fetch(`${folder}/model.json`)).json()).userDefinedMetadata.entryPoints;
    async function load() {
      const model = await tf.loadGraphModel(`${folder}/${encodeURIComponent(files[entry])}`);
      return async (inputs) => {
        const given = Object.fromEntries(inputs.map(({ name, values, shape, dtype }) => [name, tf.tensor(values, shape, dtype)]));
        const tensors = Object.entries(await runModel(model, given));
        const outputs = await Promise.all(tensors.map(async ([name, t]) => ({ name, dtype: t.dtype, shape: t.shape, values: await t.data() })));
        tf.dispose([given, tensors.map(([, tensor]) => tensor)]);
        return outputs;
      };
    }
    return { title: `TensorFlow.js ${tf.version_core}`, load };
  },

  async tflite({ backend, folder, entry }) {
    const litert = await import("../litert/core/index.js");
    await litert.loadLiteRt("../litert/core/", { jspi: backend === "webgpu" && (await litert.supportsFeature("jspi")) });
    if (backend === "webgpu" && !litert.getWebGpuDevice()) throw new Error("This browser has no WebGPU.");
    async function load() {
      const model = await litert.loadAndCompile(`${folder}/model.tflite`, { accelerator: backend, gpuOptions: { precision: "fp32" } });
      return async (inputs) => {
        const typed = ({ dtype, values }) => ({ float32: Float32Array, int32: Int32Array, uint8: Uint8Array })[dtype].from(values);
        const given = Object.fromEntries(inputs.map((input) => [input.name, new litert.Tensor(typed(input), input.shape)]));
        const outputs = [];
        for (const [name, tensor] of Object.entries(await model.run(entry, given))) {
          outputs.push({ name, dtype: tensor.type.dtype, shape: [...tensor.type.layout.dimensions], values: (await tensor.data()).slice() });
          tensor.delete();
        }
        for (const tensor of Object.values(given)) tensor.delete();
        return outputs;
      };
    }
    return { title: "LiteRT.js", load };
  },
};

async function timed(work) {
  const started = performance.now();
  return [await work(), performance.now() - started];
}

async function run(request) {
  const { title, load } = await RUNTIMES[request.format](request);
  const [model, loading] = await timed(load);
  const inputs = structuredClone(request.inputs); // the page's arrays are not this frame's `Array`
  const [outputs, first] = await timed(() => model(inputs));
  const times = [];
  const until = performance.now() + TIMING.milliseconds;
  do times.push((await timed(() => model(inputs)))[1]);
  while (times.length < TIMING.calls && performance.now() < until);
  return { title, outputs, loading, first, latency: times.sort((a, b) => a - b)[times.length >> 1] };
}
