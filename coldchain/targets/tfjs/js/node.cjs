// Usage: node node.cjs PACKAGES BACKEND. Answers each line of standard input with one line, and ends with it.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");
const { Session } = require("./session.cjs");

const BYTES = { float32: 4, int32: 4, bool: 1, string: 4, uint8: 1, uint16: 2, float16: 2 };
const OUT_OF_MEMORY = "the wasm backend ran out of its 4 GB of memory. Set `backends: [cpu]`, or use smaller inputs";

// A wasm kernel that fails only logs it, and leaves whatever was in its output's memory.
const complaints = [];
console.log = console.warn = console.error = (...words) => {
  const text = words.join(" ");
  if (/Cannot enlarge memory|XNN status|failed|not supported/i.test(text)) complaints.push(text);
};

const [packages, backend] = process.argv.slice(2);
const load = (part) => require(path.join(packages, `tfjs-${part}`));
const tf = load("core");
const { GraphModel, loadGraphModel } = load("converter");
load(`backend-${backend}`);

/** The shards' bytes, cut where weights end: TF.js copies all that it holds for each piece it gets. */
function* pieces(files, specs) {
  const sizes = specs.map((spec) => tf.util.sizeFromShape(spec.shape) * BYTES[(spec.quantization ?? spec).dtype]);
  let left = files.reduce((sum, file) => sum + fs.statSync(file).size, 0);
  let file = null;
  for (const size of [...sizes, Infinity]) {
    const piece = new Uint8Array(Math.min(size, left));
    for (let filled = 0; filled < piece.length; ) {
      file ??= fs.openSync(files.shift());
      const count = fs.readSync(file, piece, filled, Math.min(piece.length - filled, 2 ** 30));
      filled += count;
      left -= count;
      if (!count || !left) file = void fs.closeSync(file);
    }
    yield piece.buffer;
  }
}

function read(file) {
  const { weightsManifest, ...artifacts } = JSON.parse(fs.readFileSync(file, "utf8"));
  const shards = weightsManifest.flatMap((group) => group.paths).map((name) => path.join(path.dirname(file), name));
  const weightSpecs = tf.io.getWeightSpecs(weightsManifest);
  const canKeep = weightSpecs.every((spec) => spec.dtype !== "string");
  return { artifacts, weightSpecs, canKeep, source: pieces(shards, weightSpecs) };
}

// Trials differ in a few weights. The others stay from the last model, widened and packed, which is most of a load.
let kept = new Map();
const sharing = (tensor) => tf.reshape(tensor, tensor.shape); // on wasm, `clone` copies

/** By name. `tensorOf(spec, bytes)` supplies those that the last model did not have. */
function keptWeights({ weightSpecs, source }, tensorOf) {
  const [earlier, weights] = [kept, new Map()];
  kept = new Map();
  for (const spec of weightSpecs) {
    const piece = source.next().value;
    const digest = crypto.createHash("sha256").update(new Uint8Array(piece)).digest("hex");
    const key = JSON.stringify({ ...spec, name: digest });
    kept.set(key, kept.get(key) ?? earlier.get(key) ?? tensorOf(spec, piece));
    earlier.delete(key);
    weights.set(spec.name, kept.get(key));
  }
  tf.dispose([...earlier.values()]);
  return weights;
}

function keep(file, model) {
  const files = read(file);
  if (files.canKeep) keptWeights(files, (spec) => sharing(model.weights[spec.name][0]));
}

/** What `loadGraphModel(url, {streamWeights: true})` does, from a file. */
function open(file, isTrial) {
  const files = read(file);
  const { artifacts, weightSpecs, source } = files;
  if (isTrial && files.canKeep) {
    const weights = keptWeights(files, (spec, piece) => tf.io.decodeWeights(piece, [spec])[spec.name]);
    const model = new GraphModel("");
    model.loadWithWeightMap(artifacts, Object.fromEntries([...weights].map(([name, each]) => [name, sharing(each)])));
    return model;
  }
  const pull = (stream) => {
    const { done, value } = source.next();
    return done ? stream.close() : stream.enqueue(value);
  };
  const getWeightStream = () => new ReadableStream({ pull }, { highWaterMark: 0 });
  return loadGraphModel({ load: async () => ({ ...artifacts, weightSpecs, getWeightStream }) });
}

/** The wasm backend takes a failed allocation for address 0, and computes there. */
function checkAllocations(wasm) {
  wasm._malloc(1); // the first call replaces the function
  const allocate = wasm._malloc;
  wasm._malloc = (bytes) => {
    const address = bytes < 2 ** 32 && allocate(bytes);
    if (bytes && !address) throw new Error(OUT_OF_MEMORY);
    return address;
  };
}

async function main() {
  const session = new Session(tf, open, keep);
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    let reply = await session.answer(request);
    if (request.method === "start" && backend === "wasm" && !reply.error) checkAllocations(tf.backend().wasm);
    const [complaint] = complaints.splice(0);
    // XNNPACK's status 6 is a failed allocation.
    if (complaint) reply = { error: /enlarge memory|status 6/.test(complaint) ? OUT_OF_MEMORY : complaint };
    process.stdout.write(JSON.stringify(reply) + "\n");
  }
}

main();
