import { byId } from "./dom.js";
import { call, describe, keyHeader } from "./server.js";

// The document shows the task of a model that has been loaded.
await describe((await describe()).model_id);
const spec = await (await call("docs.json")).json();
window.SwaggerUIBundle({
  spec: { ...spec, servers: [{ url: new URL(".", document.baseURI).href }] },
  domNode: byId("document"),
  validatorUrl: null,
  defaultModelsExpandDepth: -1,
  requestInterceptor: (request) => ({ ...request, headers: { ...keyHeader(), ...request.headers } }),
});
byId("about").textContent = "";
