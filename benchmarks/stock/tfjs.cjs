// Stock TF.js behind a pipe: node tfjs.cjs BACKEND. Each line in is a request, and each line out is its reply.
const readline = require("node:readline");
const tf = require("@tensorflow/tfjs-core");
const { loadGraphModel } = require("@tensorflow/tfjs-converter");

const backend = process.argv[2];
require("@tensorflow/tfjs-backend-cpu");
require(`@tensorflow/tfjs-backend-${backend}`);
console.log = console.error; // standard output carries only replies

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };
let model;

function toTensor({ dtype, shape, data }) {
  const bytes = new Uint8Array(Buffer.from(data, "base64"));
  return tf.tensor(new ARRAYS[dtype](bytes.buffer), shape, dtype);
}

function fromTensor(tensor) {
  const values = tensor.dataSync();
  const data = Buffer.from(values.buffer, values.byteOffset, values.byteLength).toString("base64");
  return { dtype: tensor.dtype, shape: tensor.shape, data };
}

const REQUESTS = {
  async start() {
    if (!(await tf.setBackend(backend))) throw new Error(`The ${backend} backend did not start`);
    return {};
  },

  async load({ url }) {
    model = await loadGraphModel(url);
    return {};
  },

  async call({ inputs }) {
    const tensors = Object.fromEntries(Object.entries(inputs).map(([name, each]) => [name, toTensor(each)]));
    const names = Object.keys(model.modelSignature.outputs);
    const started = performance.now();
    const results = [model.execute(tensors, names)].flat();
    const seconds = (performance.now() - started) / 1000;
    const outputs = Object.fromEntries(names.map((name, index) => [name, fromTensor(results[index])]));
    tf.dispose([tensors, results]);
    return { outputs, seconds };
  },
};

async function serve() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { request, ...fields } = JSON.parse(line);
    const reply = await REQUESTS[request](fields).catch((error) => ({ error: String(error) }));
    process.stdout.write(`${JSON.stringify(reply)}\n`);
  }
}

serve();
