// Wires up the page, which describes the model, shows its form, sends the request and shows the answer.

import * as answer from "./answer.js";
import { Chat } from "./chat.js";
import { byId, make } from "./dom.js";
import { CHAT_PATH, chatForm, FIRST_MESSAGE, parameterNames, pathOf, taskForm } from "./form.js";
import { burst, keepPlotting } from "./live.js";
import { keepOnLeaving, memory } from "./memory.js";
import { describe, hasKey, post } from "./server.js";
import { snippets } from "./snippets.js";

const BURST = { light: 60, slow: 12 };
const BURST_TOKENS = 32;

const server = await describe();
const forms = new Map(); // A form that has been opened keeps its nodes, and so a chosen file.
let model, form, sending, bursting, opening;

async function open(name) {
  opening?.abort();
  bursting?.abort();
  const { signal } = (opening = new AbortController());
  document.querySelector("main").hidden = true;
  byId("models").value = memory.model = name;
  await stop();
  const described = await describe(name, signal).catch(() => undefined); // The page's header shows any error.
  const opened = described && (await formOf(described));
  if (!opened || signal.aborted) return;
  keepDraft();
  [model, form] = [described, opened];
  byId("about").textContent = `${model.model_id} · ${model.task} · ${model.engine} on ${model.device}`;
  byId("fields").replaceChildren(...form.nodes);
  for (const control of controls()) control.value = form.kept.draft[control.name] ?? control.value;
  byId("snippets").replaceChildren(make("small", {}, "Send a request to see its curl and Python."));
  byId("burst-result").textContent = byId("names").textContent = "";
  byId("mode").hidden = !(model.chats && model.takes_media);
  byId("restart").hidden = !form.chat;
  answer.reset(form.chat);
  document.querySelector("main").hidden = false;
  answer.scrollToEnd();
  const names = await parameterNames(model, name === server.model_id, form.chat).catch(() => []);
  if (names.length && !signal.aborted) byId("names").textContent = `This task takes ${names.join(", ")}.`;
}

// A model that chats and also reads images has two forms.
async function formOf(described) {
  const isChat = described.chats && (!described.takes_media || memory.chatting);
  const key = `${isChat ? "chat" : described.task} ${described.model_id}`;
  if (!forms.has(key)) {
    const kept = (memory.forms[key] ??= { draft: { more: "{}" }, turns: [] });
    const chat = isChat ? new Chat(kept.turns, () => send(true)) : undefined;
    const made = chat ? chatForm(described, chat) : await taskForm(described, described.model_id === server.model_id);
    forms.set(key, { ...made, kept, chat });
  }
  return forms.get(key);
}

const controls = () => [...byId("request").querySelectorAll("[name]:not([type=file])")];

function keepDraft() {
  if (form) form.kept.draft = Object.fromEntries(controls().map((control) => [control.name, control.value]));
}

function send(onlyResults = false) {
  if (sending) return;
  const controller = new AbortController();
  sending = { controller, ended: exchange(onlyResults, controller.signal).finally(() => (sending = undefined)) };
}

// It returns once the stopped request can no longer write to the page.
async function stop() {
  sending?.controller.abort();
  await sending?.ended;
}

async function exchange(onlyResults, signal) {
  answer.reset(form.chat); // Otherwise the last answer would seem to be this request's.
  setBusy(true);
  try {
    const request = form.read(onlyResults);
    byId("snippets").replaceChildren(...snippets(request, hasKey()));
    byId("served").textContent = "Waiting for the answer…";
    revealAnswer();
    const started = performance.now();
    const response = await post(request, signal);
    request.onAccepted?.();
    byId("served").textContent = await answer.show(response, request, form.chat, started);
  } catch (error) {
    byId("served").textContent = error.name === "AbortError" ? "Stopped." : "";
    if (error.name !== "AbortError") showError(error);
  } finally {
    setBusy(false);
  }
}

// In one column, the answer lies below the form, and needs room to grow.
function revealAnswer() {
  byId("answer-title").scrollIntoView({ block: matchMedia("(max-width: 48rem)").matches ? "start" : "nearest" });
}

function showError({ message, control }) {
  byId("error").textContent = message;
  if (control?.closest("details")) control.closest("details").open = true;
  control?.focus();
  byId("error").scrollIntoView({ block: "nearest" });
}

function setBusy(busy) {
  if (!busy && document.activeElement === byId("stop")) byId("send").focus({ preventScroll: true });
  byId("answer").ariaBusy = byId("send").ariaDisabled = String(busy); // A disabled button would lose the focus.
  byId("stop").hidden = !busy;
}

async function newChat() {
  await stop();
  form.chat.clear();
  answer.reset(form.chat);
}

async function sendBurst() {
  const [button, result] = [byId("burst"), byId("burst-result")];
  if (bursting) return bursting.abort();
  [bursting, button.textContent] = [new AbortController(), "Stop the burst"];
  result.textContent = "Sending…";
  try {
    // A chat's box is empty after each turn, so a burst sends the example.
    const joke = { model: model.model_id, messages: [{ role: "user", content: FIRST_MESSAGE }], max_tokens: BURST_TOKENS };
    const request = form.chat ? { path: CHAT_PATH, json: joke } : form.read();
    const statsPath = byId("choice").hidden ? "stats" : `${pathOf(model)}/stats`;
    const found = await burst(request, model.slow ? BURST.slow : BURST.light, statsPath, bursting.signal);
    result.textContent = form.chat ? `Each asked for a joke of ${BURST_TOKENS} tokens. ${found}` : found;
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
  else listModels(now);
}

function listModels({ models = {} }) {
  const names = Object.keys(models);
  byId("models").replaceChildren(...names.map((name) => make("option", { value: name }, name)));
  byId("models").value = memory.model;
  byId("choice").hidden = names.length < 2;
}

function onCtrlEnter(node, act) {
  node.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    act();
  };
}

byId("request").onsubmit = (event) => {
  event.preventDefault();
  send();
};
onCtrlEnter(byId("request"), () => byId("request").requestSubmit());
onCtrlEnter(byId("answer"), () => form.chat?.awaitsResults() && send(true));
byId("stop").onclick = stop;
byId("restart").onclick = newChat;
byId("burst").onclick = sendBurst;
byId("models").onchange = (event) => open(event.target.value);
byId("chatting").checked = memory.chatting;
byId("chatting").onchange = (event) => {
  memory.chatting = event.target.checked;
  open(memory.model);
};

listModels(server);
keepOnLeaving(keepDraft);
keepPlotting(() => (byId("away").textContent = "The server does not answer."), reloadIfChanged);
open(Object.hasOwn(server.models ?? {}, memory.model) ? memory.model : server.model_id);
