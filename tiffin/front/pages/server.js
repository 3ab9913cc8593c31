// Calls the server, with its key. Paths are relative, so the pages work behind a proxy's prefix.

import { byId, make } from "./dom.js";

const KEY = "tiffin-api-key";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

export const keyHeader = () => (hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {});

export const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

export async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { ...keyHeader(), ...options.headers } });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(`${response.status}: ${error?.message ?? error}`), { status: response.status });
}

export const typeOf = (file) => file.type || "application/octet-stream";

// A request is { path, accept, json } or { path, accept, file, parameters }.
export function post({ path, accept, json, file, parameters }, signal) {
  const headers = accept ? { Accept: accept } : {};
  let body = file;
  if (!file) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  } else if (parameters) {
    body = new FormData();
    body.append("file", file);
    body.append("parameters", JSON.stringify(parameters));
  } else {
    headers["Content-Type"] = typeOf(file);
  }
  return call(path, { method: "POST", headers, body, signal });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message ?? event.error);
      yield event;
    }
  }
}

// Returns the /info of the server, or of a model once it has loaded. It asks for the key, and waits out a restart.
export async function describe(name, signal) {
  for (;;) {
    try {
      if (name) byId("about").textContent = `Loading ${name}…`;
      return await (await call(name ? `info?${new URLSearchParams({ model: name })}` : "info", { signal })).json();
    } catch (error) {
      signal?.throwIfAborted();
      if (error.status === 401) {
        await askForKey();
      } else if (error.status < 500) {
        byId("about").textContent = error.message;
        throw error;
      } else {
        byId("about").textContent = `Waiting for the server (${error.message})`;
        await pause(2000);
        signal?.throwIfAborted();
      }
    }
  }
}

function askForKey() {
  byId("about").textContent = hasKey() ? "That key was refused." : "This server needs its API key.";
  const input = make("input", { type: "password", required: true, pattern: " *[!-~]+ *", autocomplete: "off" });
  const form = make("form", {}, make("label", {}, "API key ", input), make("button", { className: "main" }, "Use it"));
  byId("key").replaceChildren(form);
  input.focus();
  return new Promise((resume) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim()); // The key is kept for this tab only.
      form.remove();
      resume();
    };
  });
}
