// The preview page: runs a release's TF.js targets on the inputs in its form.
"use strict";

const SHOWN_VALUES = 24;
const DYNAMIC_SIZE = 32; // of any dynamic axis but the first: most models that pool or attend accept it
const TIMING = { calls: 10, milliseconds: 2000 };

const $ = (selector, within = document) => within.querySelector(selector);
const fetchJson = async (url) => (await fetch(url)).json();
const duration = (ms) => (ms < 1000 ? `${Number(ms.toPrecision(3))} ms` : `${(ms / 1000).toFixed(2)} s`);
const targetUrl = (file) => `release/${encodeURIComponent($("#target").value)}/${encodeURIComponent(file)}`;

let manifest;

function card(template, name, note) {
  const element = $(template).content.firstElementChild.cloneNode(true);
  $("span", element).textContent = name;
  $("small", element).textContent = note;
  return element;
}

function heldAs(dtype) {
  return /int/.test(dtype) ? "int32" : /float/.test(dtype) ? "float32" : dtype;
}

function showInputs() {
  const cards = Object.entries(manifest.signatures[$("#entry").value].inputs).map(([name, { dtype, shape }]) => {
    const element = card("#input", name, `${dtype} [${(shape ?? ["any shape"]).join(", ")}]`);
    const sizes = (shape ?? []).map((size, axis) => (Number.isInteger(size) ? size : axis ? DYNAMIC_SIZE : 1));
    Object.assign(element.dataset, { name, dtype: heldAs(dtype) });
    $("[name=shape]", element).value = sizes.join(", ");
    $("[name=values]", element).placeholder = { float32: "random", string: "empty" }[heldAs(dtype)] ?? "ones";
    return element;
  });
  $("#inputs").replaceChildren(...cards);
}

function readInput(element) {
  const { name, dtype } = element.dataset;
  const shape = ($("[name=shape]", element).value.match(/\d+/g) ?? []).map(Number);
  const text = $("[name=values]", element).value.trim();
  const size = tf.util.sizeFromShape(shape);
  const fill = { float32: Math.random, string: () => "" }[dtype] ?? (() => 1);
  const values = text ? [JSON.parse(text)].flat(Infinity) : Array.from({ length: size }, fill);
  if (values.length !== size) throw new Error(`${name} has ${values.length} values, and its shape takes ${size}.`);
  return [name, tf.tensor(values, shape, dtype)];
}

function showOutput({ name, dtype, shape, values }) {
  const element = card("#output", name, `${dtype} [${shape.join(", ")}]`);
  const text = (value) => (dtype === "float32" ? String(Number(value.toPrecision(5))) : String(value));
  const lines = [Array.from(values.slice(0, SHOWN_VALUES), text).join(", ") + (values.length > SHOWN_VALUES ? ", …" : "")];
  if (dtype === "float32" && shape.at(-1) > 1) {
    const row = Array.from(values.slice(0, shape.at(-1)), (value, at) => ({ value, at }));
    const top = row.sort((a, b) => b.value - a.value).slice(0, 5);
    lines.push(`Largest in the first row:${top.map(({ value, at }) => `\n  #${at}  ${text(value)}`).join("")}`);
  }
  $("pre", element).textContent = lines.join("\n\n");
  return element;
}

async function timedCall(model, inputs) {
  const started = performance.now();
  const tensors = Object.entries(await runModel(model, inputs));
  const read = async ([name, tensor]) => ({ name, dtype: tensor.dtype, shape: tensor.shape, values: await tensor.data() });
  const outputs = await Promise.all(tensors.map(read));
  const milliseconds = performance.now() - started;
  tf.dispose(tensors.map(([, tensor]) => tensor));
  return { outputs, milliseconds };
}

async function run() {
  const backend = $("#backend").value;
  if (!(await tf.setBackend(backend))) throw new Error(`This browser cannot start the ${backend} backend.`);
  const files = (await fetchJson(targetUrl("model.json"))).userDefinedMetadata.entryPoints;
  const started = performance.now();
  const model = await tf.loadGraphModel(targetUrl(files[$("#entry").value]));
  $("#load").textContent = duration(performance.now() - started);
  let inputs;
  try {
    inputs = Object.fromEntries(Array.from($("#inputs").children, readInput));
    const first = await timedCall(model, inputs);
    const times = [];
    const until = performance.now() + TIMING.milliseconds;
    do times.push((await timedCall(model, inputs)).milliseconds);
    while (times.length < TIMING.calls && performance.now() < until);
    $("#ran-on").textContent = tf.getBackend();
    $("#first").textContent = duration(first.milliseconds);
    $("#latency").textContent = duration(times.sort((a, b) => a - b)[times.length >> 1]);
    $("#outputs").replaceChildren(...first.outputs.map(showOutput));
  } finally {
    tf.dispose(inputs);
    model.dispose();
  }
}

/** Shows that `work` is running, and then what went wrong, if anything. */
async function attempt(work) {
  Object.assign($("#status"), { className: "", textContent: "Running…" });
  $("button").disabled = $("#result").hidden = true;
  try {
    await work();
    $("#status").textContent = "";
    $("#result").hidden = false;
  } catch (error) {
    Object.assign($("#status"), { className: "failed", textContent: error.message });
  }
  $("button").disabled = false;
}

async function start() {
  tf.wasm.setWasmPaths("tfjs/tfjs-backend-wasm/");
  manifest = await fetchJson("release/manifest.json");
  document.title = `${manifest.name}: coldchain preview`;
  $("#name").textContent = manifest.name;
  $("#release").textContent = `release ${manifest.release} · TensorFlow.js ${tf.version_core}`;
  const targets = Object.keys(manifest.targets).filter((name) => manifest.targets[name].format === "tfjs");
  if (!targets.length) throw new Error("This release has no TF.js target to run. Its report is linked above.");
  $("#target").append(...targets.map((name) => new Option(name, name)));
  $("#entry").append(...Object.keys(manifest.signatures).map((name) => new Option(name, name)));
  $("#backend").value = manifest.targets[targets[0]].measurements[0]?.runtime ?? "wasm";
  $("#entry").onchange = showInputs;
  $("form").onsubmit = (event) => {
    event.preventDefault();
    window.finished = attempt(run);
  };
  $("form").hidden = false;
  showInputs();
  await run();
}

window.finished = attempt(start);
