// Makes a model's form from its example request. No task is known by name, so a new one needs no code here.
// A form is its nodes, and `read`, which returns the request that they stand for.

import { byId, make } from "./dom.js";
import { codeBox, field, fileField, isObject, isText, labelled, parsed, parsedObject, requireText, textBox } from "./fields.js";
import { call } from "./server.js";

export const CHAT_PATH = "v1/chat/completions";
export const FIRST_MESSAGE = "Tell me a joke.";

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Returns the weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

export async function taskForm(model, isDefault) {
  const nodes = [];
  const { inputs, parameters: defaults = {} } = model.example;
  const path = isDefault ? "predict" : pathOf(model);
  if (model.custom_code) {
    const readFile = model.takes_media && (await fileField(nodes, "", "the body"));
    const body = labelled(nodes, codeBox("body", 4, JSON.stringify({ inputs })), "JSON");
    nodes.push(make("small", {}, "The model has code of its own, so this body is only a guess."));
    const read = () => {
      const [file, parameters] = [readFile && readFile(), orNothing(more())];
      if (file) return { path, file, parameters };
      requireText(body);
      return { path, json: { parameters, ...parsedObject(body, "The body") } };
    };
    return { nodes, read };
  }
  const accept = ["image/png", "audio/wav"].find((type) => model.answer_types.includes(type));
  const takesFile = model.takes_media && model.medium;
  const readInputs =
    !takesFile && (isObject(inputs) ? fields(nodes, inputs, { rows: 2 }) : field(nodes, "inputs", inputs, { rows: 4 }));
  const readFile = takesFile
    ? await fileField(nodes, model.medium)
    : isText(inputs) && model.modalities?.includes("image") && (await fileField(nodes, "image", "the text"));
  const readOwn = fields(nodes, defaults, { isOptional: true });
  const read = () => {
    const [file, parameters] = [readFile && readFile(), orNothing({ ...readOwn(), ...more() })];
    if (file) return { path, accept, file, parameters };
    const json = { inputs: readInputs(), parameters };
    return { path, accept, json: model.streams ? { ...json, stream: true } : json };
  };
  return { nodes, read };
}

// Its `read` can leave out the message, to send only the results of the chat's tool calls.
export function chatForm(model, chat) {
  const nodes = [];
  const system = labelled(nodes, textBox("system", 1), "optional", "system prompt");
  const message = labelled(nodes, textBox("message", 3, FIRST_MESSAGE));
  const numbers = [];
  // There is no limit at first, because a model may reason for thousands of tokens before it answers.
  const limit = labelled(numbers, make("input", { name: "max_tokens", type: "number", placeholder: "no limit" }));
  const temperature = field(numbers, "temperature", 0.3, { isOptional: true });
  nodes.push(make("div", { className: "pair" }, ...numbers));
  const readTools = toolsField(nodes);

  const read = (onlyResults = false) => {
    const hasMessage = !onlyResults && (message.value.trim() || !chat.awaitsResults());
    if (hasMessage) requireText(message);
    else chat.requireResults();
    const said = hasMessage ? message.value : undefined;
    const messages = [
      ...(system.value.trim() ? [{ role: "system", content: system.value }] : []),
      ...chat.messages(),
      ...(said ? [{ role: "user", content: said }] : []),
    ];
    const own = { tools: readTools(), max_tokens: limit.value ? limit.valueAsNumber : undefined, temperature: temperature() };
    const onAccepted = () => message.value === said && (message.value = "");
    return { path: CHAT_PATH, json: { model: model.model_id, messages, ...own, ...more(), stream: true }, said, onAccepted };
  };
  return { nodes, read };
}

function toolsField(nodes) {
  const inside = [];
  const tools = labelled(inside, codeBox("tools", 6), "a JSON list, as OpenAI's API takes it");
  const example = make("button", { type: "button", id: "example-tool" }, "Use an example");
  example.onclick = () => (tools.value = JSON.stringify([EXAMPLE_TOOL], null, 1));
  nodes.push(make("details", { id: "tools" }, make("summary", {}, "Tools"), ...inside, example));
  return () => (tools.value.trim() ? [parsed(tools)].flat() : undefined);
}

export async function parameterNames(model, isDefault, isChat) {
  const { paths } = await (await call("docs.json")).json();
  const path = isChat ? `/${CHAT_PATH}` : isDefault ? "/" : `/models/${model.model_id.replace(/^\/+/, "")}`;
  const { properties } = paths[path].post.requestBody.content["application/json"].schema;
  return Object.keys(isChat ? properties : properties.parameters.properties).sort();
}

function fields(nodes, examples, options) {
  const readers = mapValues(examples, (example, name) => field(nodes, name, example, options));
  return () => mapValues(readers, (read) => read());
}

// A name with . or .. segments is encoded whole, because a browser would resolve them.
export function pathOf({ model_id: name }) {
  const hasDots = /(^|\/)\.\.?(\/|$)/.test(name);
  return `models/${hasDots ? encodeURIComponent(name) : name.split("/").map(encodeURIComponent).join("/")}`;
}

const orNothing = (object) => (Object.values(object).some((value) => value !== undefined) ? object : undefined);

const more = () => (byId("more").value.trim() ? parsedObject(byId("more"), "More parameters") : {});
