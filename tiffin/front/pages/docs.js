import { byId } from "./dom.js";
import { describe, keyHeader } from "./server.js";

// The document shows the task of a model that has been loaded.
await describe();
window.SwaggerUIBundle({
  url: "docs.json",
  domNode: byId("document"),
  validatorUrl: null,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: -1,
  requestInterceptor: (request) => ({ ...request, headers: { ...keyHeader(), ...request.headers } }),
});
byId("about").textContent = "";
