import { byId } from "./dom.js";
import { call, describe, keyHeader } from "./server.js";

async function show() {
  const spec = await (await call("docs.json")).json();
  window.SwaggerUIBundle({
    spec: { ...spec, servers: [{ url: new URL(".", document.baseURI).href }] },
    domNode: byId("document"),
    validatorUrl: null,
    defaultModelsExpandDepth: -1,
    requestInterceptor: (request) => ({ ...request, headers: { ...keyHeader(), ...request.headers } }),
  });
  byId("about").textContent = "";
}

const server = await describe();
await show();
// The document has a task only once its model is loaded, which may take long, or fail.
if (!server.task) {
  await describe(server.model_id);
  await show();
}
