// Wires up the page, which describes the model, shows its fields, sends the request and draws the answer.

import { byId, make, media, rounded } from "./dom.js";
import { isChat, makeFields, parameterNames } from "./form.js";
import { burst, keepPlotting } from "./live.js";
import { describe, events, hasKey, post } from "./server.js";
import { snippets } from "./snippets.js";
import { draw } from "./views.js";

const MOST_JSON_CHARACTERS = 50_000;
const CUT_SHORT = "a token limit stopped the output";
const BURST = { light: 60, slow: 12 };

const server = await describe();
let model, readRequest, sending, bursting, opening;
let turns = [];

async function open(name) {
  opening?.abort();
  bursting?.abort();
  const { signal } = (opening = new AbortController());
  clear();
  document.querySelector("main").hidden = true;
  const described = await describe(name, signal).catch(() => undefined); // The page's header shows any error.
  const fields = described && (await makeFields(described, name === server.model_id));
  if (!fields || signal.aborted) return;
  [model, readRequest] = [described, fields.read];
  byId("about").textContent = `${model.model_id} · ${model.task} · ${model.engine} on ${model.device}`;
  byId("fields").replaceChildren(...fields.nodes);
  byId("snippets").replaceChildren(make("small", {}, "Send a request to see its curl and Python."));
  byId("burst-result").textContent = "";
  byId("more").value = "{}";
  byId("restart").hidden = !isChat(model);
  document.querySelector("main").hidden = false;
  byId("names").textContent = "";
  const names = await parameterNames(model, name === server.model_id).catch(() => []);
  if (names.length && !signal.aborted) byId("names").textContent = `This task takes ${names.join(", ")}.`;
}

function clear() {
  sending?.abort();
  turns = [];
  byId("answer").replaceChildren();
  byId("error").textContent = byId("served").textContent = "";
  byId("raw").hidden = true;
}

async function send() {
  if (sending) return;
  sending = new AbortController();
  byId("error").textContent = byId("served").textContent = "";
  setBusy(true);
  let streamed = false;
  try {
    const request = readRequest(turns);
    byId("snippets").replaceChildren(...snippets(request, hasKey()));
    const started = performance.now();
    const response = await post(request, sending.signal);
    streamed = response.headers.get("Content-Type")?.startsWith("text/event-stream");
    byId("answer-title").scrollIntoView({ block: matchMedia("(max-width: 48rem)").matches ? "center" : "nearest" });
    const notes = streamed ? await showStream(response, request, started) : await showWhole(response, request);
    byId("served").textContent = served(response.headers, performance.now() - started, notes);
  } catch (error) {
    if (!streamed && !isChat(model)) clear(); // Otherwise the last answer would seem to be this request's.
    if (error.name === "AbortError") byId("served").textContent = "Stopped.";
    else byId("error").textContent = error.message;
  } finally {
    sending = undefined;
    setBusy(false);
  }
}

function setBusy(busy) {
  if (!busy && document.activeElement === byId("stop")) byId("send").focus();
  byId("answer").ariaBusy = byId("send").ariaDisabled = String(busy); // A disabled button would lose the focus.
  byId("stop").hidden = !busy;
}

async function showWhole(response, request) {
  const blob = await response.blob();
  byId("raw").hidden = true;
  if (/^(image|audio)\//.test(blob.type)) return void byId("answer").replaceChildren(media(blob, "The answer"));
  const text = await blob.text();
  const answer = blob.type.includes("json") ? JSON.parse(text) : undefined;
  const listing = (answer === undefined ? text : JSON.stringify(answer, null, 2)) || "(empty)";
  const shown = listing.length > MOST_JSON_CHARACTERS ? `${listing.slice(0, MOST_JSON_CHARACTERS)}\n…` : listing;
  const nodes = answer !== undefined && drawn(answer, request);
  byId("answer").replaceChildren(...(nodes || [make("pre", {}, shown)]));
  byId("raw").hidden = !nodes;
  byId("raw").querySelector("pre").textContent = shown;
}

function drawn(answer, request) {
  try {
    return draw(answer, request);
  } catch {
    return undefined; // Custom code may use a known key for something else.
  }
}

// Shows a streamed answer as it arrives, and returns notes on its timing and its end.
async function showStream(response, { json }, started) {
  const [pane, reply] = [byId("answer"), make("span")];
  byId("raw").hidden = true;
  if (json.messages) {
    pane.append(make("p", { className: "turn user", dir: "auto" }, json.messages.at(-1).content));
    pane.append(make("p", { className: "turn", dir: "auto" }, reply));
    document.querySelector("[name=message]").value = "";
  } else {
    pane.replaceChildren(make("p", { className: "text", dir: "auto" }, make("small", {}, json.inputs), reply));
  }
  const [chat, notes] = [turns, []];
  try {
    for await (const { choices, token } of events(response)) {
      reply.append(choices?.[0]?.delta.content ?? (token && !token.special ? token.text : ""));
      pane.scrollTop = pane.scrollHeight;
      if (!notes.length && reply.textContent) notes.push(`begun in ${rounded(performance.now() - started)} ms`);
      if (choices?.[0]?.finish_reason === "length") notes.push(CUT_SHORT);
    }
    return notes;
  } finally {
    // The turn is kept after Stop too, since the page shows what was generated.
    if (json.messages) chat.push(json.messages.at(-1), { role: "assistant", content: reply.textContent });
  }
}

function served(headers, milliseconds, more = []) {
  const notes = [`${rounded(milliseconds)} ms`, ...more];
  const computed = headers.get("Server-Timing")?.match(/compute;dur=([\d.]+)/); // A stream lacks this header.
  if (computed) notes.push(`${rounded(Number(computed[1]))} ms in the model`);
  if (headers.has("X-Batch-Size")) notes.push(`in a batch of ${headers.get("X-Batch-Size")}`);
  if (headers.has("X-Truncated")) notes.push("the input was too long, and was cut");
  if (headers.has("X-Output-Truncated")) notes.push(CUT_SHORT);
  return notes.join(" · ");
}

async function sendBurst() {
  const [button, result] = [byId("burst"), byId("burst-result")];
  if (bursting) return bursting.abort();
  [bursting, button.textContent] = [new AbortController(), "Stop the burst"];
  result.textContent = "Sending…";
  try {
    // A chat's box is empty after each turn, so a burst sends the example.
    const chat = { model: model.model_id, messages: model.example.inputs, max_tokens: 32 };
    const request = isChat(model) ? { path: "v1/chat/completions", json: chat } : readRequest();
    const found = await burst(request, model.slow ? BURST.slow : BURST.light, bursting.signal);
    result.textContent = isChat(model) ? `Each asked for a joke of ${chat.max_tokens} tokens. ${found}` : found;
  } catch (error) {
    result.textContent = error.name === "AbortError" ? "" : error.message;
  }
  [bursting, button.textContent] = [undefined, "Send a burst"];
}

async function reloadIfChanged() {
  byId("away").textContent = "";
  const now = await describe();
  const changed = (key) => server[key] && now[key] && server[key] !== now[key];
  if (changed("model_id") || changed("task")) location.reload();
}

byId("request").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("request").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    send();
  }
};
byId("stop").onclick = () => sending?.abort();
byId("restart").onclick = clear;
byId("burst").onclick = sendBurst;
byId("models").onchange = (event) => open(event.target.value);

const names = Object.keys(server.models ?? {});
byId("models").append(...names.map((name) => make("option", { value: name }, name)));
byId("choice").hidden = names.length < 2;
keepPlotting(() => (byId("away").textContent = "The server does not answer."), reloadIfChanged);
open(server.model_id);
