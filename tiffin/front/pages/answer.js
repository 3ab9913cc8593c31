// Shows a response in the page's answer pane, whole or as it streams.

import { byId, make, media, rounded } from "./dom.js";
import { events } from "./server.js";
import { draw } from "./views.js";

const MOST_JSON_CHARACTERS = 50_000;
const CUT_SHORT = "a token limit stopped the output";
const ROUNDING_PIXELS = 2;

const pane = byId("answer");

// Empties the pane and the lines around it. A chat stays in the pane.
export function reset(chat) {
  if (!pane.contains(chat?.node ?? null)) pane.replaceChildren(...(chat ? [chat.node] : []));
  byId("error").textContent = byId("served").textContent = "";
  byId("raw").hidden = true;
}

export const scrollToEnd = () => (pane.scrollTop = pane.scrollHeight);

// Returns a line on how the request was served.
export async function show(response, request, chat, started) {
  const { headers } = response;
  const isStream = headers.get("Content-Type")?.startsWith("text/event-stream");
  const notes = isStream ? await showStream(response, request, chat, started) : await showWhole(response, request);
  const computed = headers.get("Server-Timing")?.match(/compute;dur=([\d.]+)/); // A stream lacks this header.
  if (computed) notes.push(`${rounded(Number(computed[1]))} ms in the model`);
  if (Number(headers.get("X-Batch-Size"))) notes.push(`in a batch of ${headers.get("X-Batch-Size")}`);
  if (headers.has("X-Truncated")) notes.push("the input was too long, and was cut");
  if (headers.has("X-Output-Truncated")) notes.push(CUT_SHORT);
  return [`${rounded(performance.now() - started)} ms`, ...new Set(notes)].join(" · ");
}

async function showWhole(response, request) {
  const blob = await response.blob();
  if (/^(image|audio)\//.test(blob.type)) {
    pane.replaceChildren(media(blob, "The answer"));
    return [];
  }
  const text = await blob.text();
  const answer = blob.type.includes("json") ? JSON.parse(text) : undefined;
  const listing = (answer === undefined ? text : JSON.stringify(answer, null, 2)) || "(empty)";
  const shown = listing.length > MOST_JSON_CHARACTERS ? `${listing.slice(0, MOST_JSON_CHARACTERS)}\n…` : listing;
  const nodes = answer !== undefined && drawn(answer, request);
  pane.replaceChildren(...(nodes || [make("pre", {}, shown)]));
  byId("raw").hidden = !nodes;
  byId("raw").querySelector("pre").textContent = shown;
  return [];
}

function drawn(answer, request) {
  try {
    return draw(answer, request);
  } catch {
    return undefined; // Custom code may use a known key for something else.
  }
}

async function showStream(response, { json, said }, chat, started) {
  const [reply, notes] = [make("span"), []];
  if (chat) chat.begin(said);
  else pane.replaceChildren(make("p", { className: "text", dir: "auto" }, make("small", {}, json?.inputs ?? ""), reply));
  scrollToEnd();
  try {
    for await (const { choices = [], token, details } of events(response)) {
      following(() => (chat ? choices.forEach((choice) => chat.add(choice)) : reply.append(textOf(token))));
      const hasText = textOf(token) || choices.some(({ delta }) => delta.content || delta.reasoning_content || delta.tool_calls);
      if (hasText && !notes.length) notes.push(`begun in ${rounded(performance.now() - started)} ms`);
      if ([details, ...choices].some((each) => each?.finish_reason === "length")) notes.push(CUT_SHORT);
    }
    return notes;
  } finally {
    following(() => chat?.end()); // The turn is kept after Stop too, since the page shows what was generated.
  }
}

const textOf = (token) => (token && !token.special ? token.text : "");

// Makes a change, and scrolls with it unless the reader has scrolled away from the end.
function following(change) {
  const wasAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < ROUNDING_PIXELS;
  change();
  if (wasAtEnd) scrollToEnd();
}
