// The preview page: runs a release's browser targets on the inputs in its form, beside the source model's answer.
"use strict";

const SHOWN_VALUES = 6;
const DYNAMIC_SIZE = 32; // for a release that names no sizes: most models that pool or attend accept it
const MOST_VALUES = 2 ** 27;
const BACKENDS = {
  tfjs: { wasm: "wasm", webgl: "webgl", webgpu: "webgpu", cpu: "cpu" },
  tflite: { browser: "wasm", gpu: "webgpu" },
}; // by their names in the manifest

const $ = (selector, within = document) => within.querySelector(selector);
const fetchJson = async (url) => (await fetch(url)).json();
const duration = (ms) => (ms < 1000 ? `${Number(ms.toPrecision(3))} ms` : `${(ms / 1000).toFixed(2)} s`);
const product = (shape) => shape.reduce((a, b) => a * b, 1);
const target = () => manifest.targets[$("#target").value];
const sample = () => manifest.samples?.[$("#entry").value];

let manifest;

/** As the source model's answer in the manifest was made. */
function pattern(dtype, at) {
  const fraction = (Math.imul(at + 1, 2654435761) >>> 8) / 2 ** 24;
  return dtype === "string" ? "a" : dtype === "float32" ? fraction : Number(fraction >= 0.5);
}

function errorText(error) {
  if (!Number.isFinite(error)) return "infinite";
  const rounded = Number(error.toPrecision(3));
  return rounded && rounded < 1e-4 ? rounded.toExponential().replace(/e-(\d)$/, "e-0$1") : String(rounded);
}

function card(template, name, note) {
  const element = $(template).content.firstElementChild.cloneNode(true);
  $("span", element).textContent = name;
  $("small", element).textContent = note;
  return element;
}

function heldAs(dtype) {
  if (target().format === "tflite" && dtype === "uint8") return dtype;
  return /int/.test(dtype) ? "int32" : /float/.test(dtype) ? "float32" : dtype;
}

function showTarget() {
  const names = BACKENDS[target().format];
  const validated = target().measurements.map((each) => each.runtime).filter((name) => name in names);
  const option = (name) => new Option(`${names[name]}${validated.includes(name) ? "" : " (not validated)"}`, names[name]);
  $("#backend").replaceChildren(...Array.from(new Set([...validated, ...Object.keys(names)]), option));
  showInputs();
}

function showInputs() {
  const cards = Object.entries(manifest.signatures[$("#entry").value].inputs).map(([name, { dtype, shape }]) => {
    const element = card("#input", name, `${dtype} [${(shape ?? ["any shape"]).join(", ")}]`);
    const known = sample()?.inputs[name];
    const size = (word, axis) => (Number.isInteger(word) ? word : (target().sizes?.[word] ?? known?.shape[axis] ?? (axis ? DYNAMIC_SIZE : 1)));
    Object.assign(element.dataset, { name, dtype: heldAs(dtype) });
    $("[name=shape]", element).value = (shape?.map(size) ?? known?.shape ?? []).join(", ");
    $("[name=values]", element).placeholder = known?.zeros ? "zeros" : `${[0, 1, 2, 3].map((at) => short(pattern(heldAs(dtype), at))).join(", ")}, …`;
    return element;
  });
  $("#inputs").replaceChildren(...cards);
}

function readInput(element) {
  const { name, dtype } = element.dataset;
  const words = $("[name=shape]", element).value.split(/[\s,x×()[\]]+/).filter(Boolean);
  if (!words.every((word) => /^\d+$/.test(word))) throw new Error(`The shape of ${name} needs whole numbers, as in 1, 28, 28.`);
  const shape = words.map(Number);
  const size = product(shape);
  if (size > MOST_VALUES) throw new Error(`The shape of ${name} takes ${size} values, which is too many for a browser.`);
  const text = $("[name=values]", element).value.trim();
  const zeros = sample()?.inputs[name].zeros;
  const values = text ? parsed(name, text) : Array.from({ length: size }, (_, at) => (zeros ? 0 : pattern(dtype, at)));
  if (values.length !== size) throw new Error(`${name} has ${values.length} values, and its shape takes ${size}.`);
  return { name, dtype, shape, values, isFixed: !text };
}

function parsed(name, text) {
  try {
    return JSON.parse(`[${text}]`).flat(Infinity);
  } catch {
    throw new Error(`The values of ${name} cannot be read. Write them like [1, 2.5, 3].`);
  }
}

/** The source's answer holds for the fixed input, and for its first rows where the model has a batch axis. */
function sourceAnswers(inputs) {
  const signature = manifest.signatures[$("#entry").value];
  const isBatch = (word) => typeof word === "string" && Object.values(signature.outputs).every(({ shape }) => shape?.[0] === word);
  const isSame = ({ name, shape, isFixed }) => {
    const known = sample().inputs[name].shape;
    const fits = (size, axis) => size === known[axis] || (!axis && size < known[0] && isBatch(signature.inputs[name].shape?.[0]));
    return isFixed && shape.length === known.length && shape.every(fits);
  };
  return sample() && inputs.every(isSame) ? sample().outputs : {};
}

/** `norm(got - want) / norm(want)`, over the numbers that the manifest keeps. */
function compared({ shape, values }, answer) {
  const pairs = answer.values.map((want, at) => ({ at: at * answer.stride, got: Number(values[at * answer.stride]), want: Number(want) }));
  const kept = pairs.filter(({ at }) => at < values.length);
  const finite = kept.filter(({ want }) => Number.isFinite(want));
  const matches = String(shape.slice(1)) === String(answer.shape.slice(1)) && kept.every(({ got, want }) => Number.isFinite(want) || Object.is(got, want));
  const distance = Math.hypot(...finite.map(({ got, want }) => got - want));
  return { kept, error: matches ? distance / (Math.hypot(...finite.map(({ want }) => want)) || 1) : Infinity };
}

function short(value) {
  return typeof value === "number" && !Number.isInteger(value) ? String(Number(value.toPrecision(5))) : String(value);
}

function showOutput(output) {
  const { name, dtype, shape, values, comparison } = output;
  const element = card("#output", name, `${dtype} [${shape.join(", ")}]${comparison ? ` · error ${errorText(comparison.error)}` : ""}`);
  const row = (label, key) => label.padEnd(8) + comparison.kept.slice(0, SHOWN_VALUES).map((pair) => short(pair[key]).padStart(11)).join("");
  const lines = comparison
    ? [[row("index", "at"), row("source", "want"), row("browser", "got")].join("\n")]
    : [Array.from(values.slice(0, SHOWN_VALUES), short).join(", ") + (values.length > SHOWN_VALUES ? ", …" : "")];
  if (dtype === "float32" && shape.at(-1) > 1 && !Object.values(manifest.state?.feeds ?? {}).includes(name)) {
    const first = Array.from(values.slice(0, shape.at(-1)), (value, at) => ({ value, at }));
    const top = first.sort((a, b) => b.value - a.value).slice(0, 5);
    lines.push(`Largest in the first row: ${top.map(({ value, at }) => `#${at} ${short(value)}`).join(", ")}`);
  }
  $("pre", element).textContent = lines.join("\n\n");
  return element;
}

async function inFreshFrame(request) {
  const frame = Object.assign(document.createElement("iframe"), { src: "preview/runner.html", hidden: true });
  await new Promise((loaded) => document.body.append(Object.assign(frame, { onload: loaded })));
  try {
    return structuredClone(await frame.contentWindow.run(request));
  } finally {
    frame.remove();
  }
}

async function run() {
  const inputs = Array.from($("#inputs").children, readInput);
  const [backend, entry, folder] = [$("#backend").value, $("#entry").value, `../release/${encodeURIComponent($("#target").value)}`];
  const { title, outputs, loading, first, latency } = await inFreshFrame({ format: target().format, backend, entry, folder, inputs });
  const answers = sourceAnswers(inputs);
  for (const output of outputs) output.comparison = answers[output.name] && compared(output, answers[output.name]);
  const errors = outputs.filter((output) => output.comparison).map((output) => output.comparison.error);
  $("#ran-on").textContent = backend;
  $("#error").textContent = errors.length ? errorText(Math.max(...errors)) : "unknown";
  $("#latency").textContent = duration(latency);
  $("#first").textContent = duration(first);
  $("#load").textContent = duration(loading);
  $("#about").textContent = `In ${title}. ${
    errors.length
      ? "Error is the distance from the source model's answer, relative to its size. The fixed input is unlike real data, so a quantized target may be further off here than in its report."
      : "The release holds no answer of the source model for this input."
  }`;
  $("#outputs").replaceChildren(...outputs.map(showOutput));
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
    Object.assign($("#status"), { className: "failed", textContent: error?.message ?? String(error) });
  }
  $("button").disabled = false;
}

async function start() {
  const { targets, standing } = await fetchJson("chosen/targets.json");
  manifest = await fetchJson("release/manifest.json");
  document.title = `${manifest.name}: coldchain preview`;
  $("#name").textContent = manifest.name;
  $("#release").textContent = `${standing} ${manifest.release}`;
  if (!targets.length) {
    throw new Error("No target is for a browser: add a `tfjs` one, or `browser` to a TFLite target's `backends`. The report is linked above.");
  }
  $("#target").append(...targets.map((name) => new Option(name, name)));
  $("#entry").append(...Object.keys(manifest.signatures).map((name) => new Option(name, name)));
  $("#target").onchange = showTarget;
  $("#entry").onchange = showInputs;
  $("form").onsubmit = (event) => {
    event.preventDefault();
    window.finished = attempt(run);
  };
  $("form").hidden = false;
  showTarget();
  await run();
}

window.finished = attempt(start);
