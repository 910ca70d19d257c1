// Loads and calls models for coldchain, in Node or in a browser. Requests and replies are JSON, tensors in base64.
"use strict";

const TYPED_ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

function fromBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

function toBase64({ buffer, byteOffset, byteLength }) {
  const bytes = new Uint8Array(buffer, byteOffset, byteLength);
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode.apply(null, bytes.subarray(at, at + 8192));
  return btoa(binary);
}

/** Runs a model, and resolves to its output tensors by name. */
async function runModel(model, inputs) {
  const names = Object.keys(model.signature.outputs);
  let results;
  try {
    results = model.execute(inputs, names);
  } catch (error) {
    // TF.js finds loops, branches and lookup tables before it runs anything.
    if (!error.message.includes("executeAsync")) throw error;
    results = await model.executeAsync(inputs, names);
  }
  return Object.fromEntries([results].flat().map((tensor, at) => [names[at], tensor]));
}

class Session {
  /** `open(location, isTrial)` resolves to a graph model. `keepWeights(location, model)` serves later trials. */
  constructor(tf, open, keepWeights = () => {}) {
    this.tf = tf;
    this.open = open;
    this.keepWeights = keepWeights;
    this.models = new Map();
  }

  async answer({ method, ...request }) {
    try {
      return await this[method](request);
    } catch (error) {
      return { error: String(error?.message ?? error) };
    }
  }

  async start({ backend }) {
    if (!(await this.tf.setBackend(backend))) throw new Error(`the ${backend} backend does not start`);
    return { version: this.tf.version_core };
  }

  async load({ location, isTrial }) {
    this.isTrial = isTrial;
    for (const model of this.models.values()) model.dispose();
    this.models.clear();
    await this.model(location);
    return {};
  }

  keep({ location }) {
    this.keepWeights(location, this.models.get(location));
    return {};
  }

  async model(location) {
    if (!this.models.has(location)) this.models.set(location, await this.open(location, this.isTrial));
    return this.models.get(location);
  }

  async call({ location, inputs }) {
    const model = await this.model(location);
    const given = Object.fromEntries(Object.entries(inputs).map(([name, input]) => [name, this.tensor(input)]));
    const started = performance.now();
    const results = Object.entries(await runModel(model, given));
    const values = await Promise.all(results.map(([, t]) => (t.dtype === "string" ? t.bytes() : t.data())));
    const seconds = (performance.now() - started) / 1000;
    const outputs = results.map(([name, { dtype, shape }], at) => {
      const data = dtype === "string" ? values[at].map(toBase64) : toBase64(TYPED_ARRAYS[dtype].from(values[at]));
      return [name, { dtype, shape, data }];
    });
    this.tf.dispose([Object.values(given), results.map(([, tensor]) => tensor)]);
    return { outputs: Object.fromEntries(outputs), seconds };
  }

  /** For each kind of extreme, its amount and the node that has it. A constant's own may be a harmless bound. */
  async measure(request) {
    const model = await this.model(request.location);
    const found = { size: [0, ""], float: [0, ""], inexact: [0, ""] };
    this.tf.env().set("KEEP_INTERMEDIATE_TENSORS", true);
    await this.call(request);
    for (const [node, tensors] of Object.entries(model.getIntermediateTensors())) {
      const note = (kind, amount) => amount > found[kind][0] && (found[kind] = [amount, node]);
      for (const tensor of tensors.filter(Boolean)) {
        note("size", tensor.size);
        if (node in model.weights || tensor.dtype === "string") continue;
        for (const number of tensor.dataSync()) {
          const size = Math.abs(number);
          if (tensor.dtype === "float32") size < Infinity && note("float", size);
          else if (Math.fround(size) !== size && size !== 2 ** 31 - 1 && !(node in request.inputs)) note("inexact", size);
        }
      }
    }
    model.disposeIntermediateTensors();
    return found;
  }

  tensor({ dtype, shape, data }) {
    if (dtype === "string") return this.tf.engine().makeTensor(data.map(fromBase64), shape, dtype);
    return this.tf.tensor(new TYPED_ARRAYS[dtype](fromBase64(data).buffer), shape, dtype);
  }
}

if (typeof module === "object") module.exports = { Session };
