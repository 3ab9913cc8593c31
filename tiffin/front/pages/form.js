// Makes a model's fields from its example request. No task is known by name, so a new one needs no code here.

import { byId, make, media } from "./dom.js";
import { call } from "./server.js";

const CHAT_PARAMETERS = { max_tokens: 256, temperature: 0.3 };

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

export const isChat = (model) => model.chats && !model.takes_media;

// Returns the nodes, and a function that reads a request from them, given the turns of a chat so far.
export async function makeFields(model, isDefault) {
  const nodes = [];
  const { inputs, parameters: defaults = {} } = model.example;
  const add = (name, example, rows) => field(nodes, name, example, rows);
  const addAll = (examples, rows) => {
    const readers = mapValues(examples, (example, name) => add(name, example, rows));
    return () => mapValues(readers, (each) => each());
  };
  const path = isDefault ? "predict" : `models/${pathOf(model.model_id)}`;
  const accept = model.custom_code ? "" : ["image/png", "audio/wav"].find((x) => model.answer_types.includes(x));
  const readFile = model.takes_media && (model.medium || model.custom_code) && (await fileField(nodes, model.medium));

  let read;
  if (isChat(model)) {
    const message = add("message", inputs.at(-1).content, 3);
    const readOwn = addAll(CHAT_PARAMETERS, 1);
    read = (turns) => {
      if (!message().trim()) throw new Error("Write a message first.");
      const messages = [...turns, { role: "user", content: message() }];
      const json = { model: model.model_id, messages, ...readOwn(), ...more(), stream: true };
      return { path: "v1/chat/completions", json };
    };
  } else if (model.custom_code) {
    const body = add("body", { inputs }, 5);
    nodes.push(make("small", {}, "The model has code of its own, so this body is only a guess."));
    read = () => {
      const [file, parameters] = [readFile && readFile(), orNothing(more())];
      return file ? { path, file, parameters } : { path, json: { parameters, ...object(body(), "The body") } };
    };
  } else {
    const readInputs = !readFile && (isObject(inputs) ? addAll(inputs, 2) : add("inputs", inputs, 4));
    const readImage = isText(inputs) && !readFile && model.modalities?.includes("image") && (await fileField(nodes, "image", true));
    const readOwn = addAll(defaults, 1);
    read = () => {
      const parameters = orNothing({ ...readOwn(), ...more() });
      if (readFile) return { path, accept, file: required(readFile()), parameters };
      if (readImage && readImage()) return { path, accept, file: readImage(), parameters };
      const json = { inputs: readInputs(), parameters };
      return { path, accept, json: model.streams ? { ...json, stream: true } : json };
    };
  }
  return { nodes, read };
}

export async function parameterNames(model, isDefault) {
  const { paths } = await (await call("docs.json")).json();
  const path = isChat(model) ? "/v1/chat/completions" : isDefault ? "/" : `/models/${model.model_id.replace(/^\/+/, "")}`;
  const { properties } = paths[path].post.requestBody.content["application/json"].schema;
  return Object.keys(isChat(model) ? properties : properties.parameters.properties).sort();
}

// A name with . or .. segments is encoded whole, because a browser would resolve them.
const pathOf = (name) =>
  /(^|\/)\.\.?(\/|$)/.test(name) ? encodeURIComponent(name) : name.split("/").map(encodeURIComponent).join("/");

const orNothing = (object) => (Object.values(object).some((value) => value !== undefined) ? object : undefined);

function required(file) {
  if (!file) throw new Error("Choose a file first.");
  return file;
}

function parsed(text, name) {
  // A long integer, such as a seed, is kept as written, because a Number would round it.
  const exact = (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) && JSON.rawJSON ? JSON.rawJSON(source) : value;
  try {
    return JSON.parse(text, exact);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
}

function object(value, name) {
  if (!isObject(value)) throw new Error(`${name} must be a JSON object, in braces.`);
  return value;
}

const more = () => object(parsed(byId("more").value.trim() || "{}", "More parameters"), "More parameters");

// Adds the control that suits the example, and returns a function that reads it.
function field(nodes, name, example, rows) {
  let [control, hint, read] = [make("textarea", { name, rows, dir: "auto" }), "", () => control.value];
  if (typeof example === "number") {
    control = make("input", { name, type: "number", step: "any", value: example });
    read = () => (control.value === "" ? undefined : control.valueAsNumber);
  } else if (isText(example)) {
    control.value = example;
  } else if (Array.isArray(example) && example.every(isText)) {
    Object.assign(control, { value: example.join("\n"), rows: example.length + 1 });
    [hint, read] = ["one to a line", () => control.value.split("\n").filter((line) => line.trim())];
  } else {
    Object.assign(control, { value: JSON.stringify(example), className: "code", spellcheck: false, rows: 4 });
    [hint, read] = ["JSON", () => parsed(control.value, name)];
  }
  nodes.push(make("label", {}, `${name} `, make("small", {}, hint), control));
  return read;
}

async function fileField(nodes, medium, isOptional = false) {
  const input = make("input", { type: "file", name: "file", accept: medium ? `${medium}/*` : "" });
  const preview = make("div", { className: "preview" });
  const sample = isOptional ? undefined : await sampleFile(medium);
  const chosen = () => input.files[0] ?? sample;
  input.onchange = () => {
    const file = chosen();
    preview.replaceChildren(/^(image|audio)\//.test(file?.type) ? media(file, "The input") : "");
  };
  input.onchange();
  const link = sample && make("a", { href: `ui/sample-${medium}`, download: sample.name }, "the sample");
  const hint = link ? ["until you choose one, it is ", link] : [isOptional ? "in place of the text" : medium ? "" : "in place of the body"];
  nodes.push(make("label", {}, `${medium || "file"} `, make("small", {}, ...hint), input), preview);
  return chosen;
}

async function sampleFile(medium) {
  const name = { image: "photo.png", audio: "speech.mp3" }[medium];
  const blob = name && (await (await fetch(`ui/sample-${medium}`)).blob());
  return blob && new File([blob], name, { type: blob.type });
}
