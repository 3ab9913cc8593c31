// Shows the OpenAPI document in Swagger UI. The key is added only as a request leaves, so Swagger UI never shows it.

import { byId, make } from "./dom.js";
import { call, describe, hasKey, keyHeader } from "./server.js";
import { KEY_IN_CURL } from "./snippets.js";

const curlPlugin = (system) => ({
  fn: {
    requestSnippetGenerator_keyless(request) {
      const command = system.fn.requestSnippetGenerator_curl_bash(request);
      return hasKey() ? `${command} \\\n  ${KEY_IN_CURL}` : command;
    },
  },
});

function prepared(request) {
  if (request.body instanceof FormData) {
    // Swagger UI sends a field that was left blank as an empty text.
    const filled = [...request.body].filter(([, value]) => value !== "");
    request.body = new FormData();
    for (const [name, value] of filled) request.body.append(name, value);
  }
  request.userFetch = (url, options) => fetch(url, { ...options, headers: { ...options.headers, ...keyHeader() } });
  return request;
}

async function show() {
  const file = await (await call("docs.json")).blob();
  // The page asks for the key itself. One given to Swagger UI's own dialog would show in its curl.
  const { security, ...spec } = JSON.parse(await file.text());
  delete spec.components.securitySchemes;
  // A link cannot send the key, so it leads to the copy that was fetched.
  if (security) Object.assign(byId("source"), { href: URL.createObjectURL(file), download: "docs.json" });
  byId("source").hidden = false;
  window.SwaggerUIBundle({
    spec: { ...spec, servers: [{ url: new URL(".", document.baseURI).href }] },
    domNode: byId("document"),
    validatorUrl: null,
    defaultModelsExpandDepth: -1,
    requestInterceptor: prepared,
    plugins: [curlPlugin],
    requestSnippetsEnabled: true,
    requestSnippets: { generators: { keyless: { title: "curl", syntax: "bash" } }, languages: ["keyless"] },
  });
  const unloaded = Object.values(spec.paths).flatMap((methods) => methods.post?.["x-unloaded-model"] ?? []);
  const button = (name) => make("button", { className: "btn", onclick: () => load(name) }, name);
  byId("unloaded").replaceChildren(...(unloaded.length ? ["Load a model to see its own example: ", ...unloaded.map(button)] : []));
  byId("about").textContent = "";
}

// The document has a task only once its model is loaded, which may take long, or fail.
async function load(name) {
  await describe(name);
  await show();
}

const server = await describe();
await show();
if (!server.task) await load(server.model_id);
