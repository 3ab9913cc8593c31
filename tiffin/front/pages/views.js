// Draws an answer by its shape. An answer of no known shape is shown as JSON.

import { make, media, percent } from "./dom.js";
import { isText } from "./fields.js";

const MOST_BARS = 50;
const MOST_CELLS = 96;
const MOST_ROWS = 32;
const HUES = [28, 205, 140, 285, 350, 55, 175, 245];

const allHave = (value, ...keys) =>
  Array.isArray(value) && value.length > 0 && value.every((each) => keys.every((key) => each?.[key] !== undefined));
const paired = (labels, scores) => labels.map((label, at) => [label, scores[at]]);
const labelOf = (each) => each.entity_group ?? each.entity ?? each.label ?? each.token_str ?? each.answer;

// Returns the nodes that show the answer, or nothing if its shape is unknown.
export function draw(answer, request) {
  const inputs = request.json?.inputs;
  const list = Array.isArray(answer) ? answer : [answer];
  const text = inputs?.context ?? inputs;
  const image = request.file?.type.startsWith("image/") && request.file;

  if (Array.isArray(answer) && !answer.length) return [make("p", {}, "Nothing was found.")];
  if (image && allHave(list, "box")) return [boxes(list, image), scoreBars(list)];
  if (allHave(list, "mask")) return [gallery(list.map((each) => [each.label, each.mask]))];
  if (isText(answer?.depth)) return [gallery([["Depth", answer.depth]])];
  if (isText(text) && allHave(list, "start", "end")) return spansOf(text, list);
  if (inputs?.texts && allHave(list, "index")) return [bars(list.map((x) => [inputs.texts[x.index], x.score]))];
  if (allHave(list, "score") && list.every((each) => labelOf(each) !== undefined)) return [scoreBars(list)];
  if (answer?.labels && answer.scores) return [bars(paired(answer.labels, answer.scores))];
  if (answer?.similarities && inputs?.sentences) return [bars(paired(inputs.sentences, answer.similarities))];
  if (list.every((each) => isText(written(each)))) return list.flatMap(passage);
  if (list.every((each) => allHave(each, "score"))) return list.flatMap((each) => draw(each, request) ?? []);
  if (answer?.embeddings?.indices) return sparse(answer.embeddings);
  if (isText(inputs) && Array.isArray(answer?.embeddings?.[0])) return tokenVectors(answer.embeddings);
  return vector(answer?.embeddings ?? answer);
}

const written = (each) =>
  each?.text ?? each?.generated_text ?? each?.summary_text ?? each?.translation_text ?? each?.answer;

function passage(each) {
  const chunks = (each.chunks ?? []).filter((chunk) => chunk.timestamp);
  const timed = chunks.map(({ text, timestamp: [start, end] }) =>
    make("p", {}, make("small", {}, `${start ?? ""}–${end ?? ""} s `), text),
  );
  return [make("p", { className: "text", dir: "auto" }, written(each).trim()), ...timed];
}

function scoreBars(found, text) {
  const characters = Array.from(text ?? "");
  const words = (each) => (text && each.answer === undefined ? characters.slice(each.start, each.end).join("") : "");
  const name = (each) => (words(each) ? `${words(each)} · ${labelOf(each)}` : labelOf(each));
  return bars(found.filter((each) => typeof each.score === "number").map((each) => [name(each), each.score]));
}

function bars(pairs) {
  // The scale may reach beyond 0 and 1, because a reranker's scores are not probabilities.
  const shown = pairs.slice(0, MOST_BARS);
  const scores = shown.map(([, score]) => score);
  const [low, high] = [Math.min(0, ...scores), Math.max(1, ...scores)];
  const rows = shown.map(([label, score]) => {
    const fill = make("i", { style: { width: percent((score - low) / (high - low)) } });
    const parts = [make("span", { dir: "auto" }, String(label)), make("b", {}, score.toFixed(4))];
    return make("li", {}, ...parts, make("div", {}, fill));
  });
  const rest = pairs.length - shown.length;
  return make("ul", { className: "bars" }, ...rows, rest ? make("li", {}, `and ${rest} more`) : "");
}

function colours() {
  const known = new Map();
  return (node, label) => {
    if (!known.has(label)) known.set(label, HUES[known.size % HUES.length]);
    node.style.setProperty("--hue", known.get(label));
    return node;
  };
}

function spansOf(text, found) {
  const spans = allHave(found, "entity_group") ? wholeWords(text, found) : found;
  const note = `The answer has ${found.length} pieces. Those of one word are joined here, under the first one's label.`;
  return [highlighted(text, spans), scoreBars(spans, text), spans.length < found.length ? make("small", {}, note) : ""];
}

// The strategy "simple" starts a new entity in the middle of a word wherever the model tags a piece as a beginning.
function wholeWords(text, pieces) {
  const wordStarts = new Set();
  let offset = 0;
  for (const { segment } of new Intl.Segmenter(undefined, { granularity: "word" }).segment(text)) {
    wordStarts.add(offset);
    offset += Array.from(segment).length;
  }
  const joined = [];
  for (const piece of pieces) {
    const last = joined.at(-1);
    if (piece.start > 0 && last?.end === piece.start && !wordStarts.has(piece.start)) last.end = piece.end;
    else joined.push({ ...piece });
  }
  return joined;
}

function highlighted(text, spans) {
  const characters = Array.from(text); // The server counts code points, and JavaScript counts UTF-16 units.
  const [paragraph, coloured] = [make("p", { className: "text", dir: "auto" }), colours()];
  const kept = [];
  for (const span of spans) {
    if (span.end > span.start && kept.every((each) => each.end <= span.start || span.end <= each.start)) kept.push(span);
  }
  let reached = 0;
  for (const span of kept.sort((one, other) => one.start - other.start)) {
    const label = span.answer === undefined ? String(labelOf(span) ?? "") : "";
    const mark = coloured(make("mark", {}, characters.slice(span.start, span.end).join("")), label);
    mark.dataset.label = label;
    paragraph.append(characters.slice(reached, span.start).join(""), mark);
    reached = span.end;
  }
  paragraph.append(characters.slice(reached).join(""));
  return paragraph;
}

function boxes(found, file) {
  const picture = media(file, `The image, with ${found.length} boxes`);
  const [frame, coloured] = [make("div", { className: "boxes" }, picture), colours()];
  picture.addEventListener("load", () => {
    const [across, down] = [(x) => percent(x / picture.naturalWidth), (y) => percent(y / picture.naturalHeight)];
    for (const { label, box } of found) {
      const [left, top] = [Math.max(0, box.xmin), Math.max(0, box.ymin)];
      const style = { left: across(left), top: down(top), width: across(box.xmax - left), height: down(box.ymax - top) };
      frame.append(coloured(make("div", { style }, make("span", {}, String(label))), label));
    }
  });
  return frame;
}

function gallery(pictures) {
  const figure = ([label, png]) =>
    make("figure", {}, make("img", { src: `data:image/png;base64,${png}`, alt: "" }), make("figcaption", {}, String(label)));
  return make("div", { className: "gallery" }, ...pictures.slice(0, MOST_BARS).map(figure));
}

function sparse({ indices, values }) {
  const pairs = paired(indices.map((index) => `Dimension ${index}`), values).sort((one, other) => other[1] - one[1]);
  return [make("p", {}, `${pairs.length} dimensions are active. The largest first:`), bars(pairs)];
}

function tokenVectors(rows) {
  const shown = rows.slice(0, MOST_ROWS).map((row) => row.slice(0, MOST_CELLS));
  const largest = Math.max(...shown.flat().map(Math.abs)) || 1;
  const cell = (x) => make("i", { className: x < 0 ? "negative" : "", style: { opacity: Math.abs(x) / largest } });
  const part = `${shown.length} × ${shown[0].length}`;
  return [
    make("p", {}, `${rows.length} tokens, with ${rows[0].length} numbers each. The first ${part}:`),
    make("div", { className: "tokens", ariaHidden: "true" }, ...shown.map((row) => make("div", {}, ...row.map(cell)))),
  ];
}

function vector(numbers) {
  const shape = [];
  let row;
  for (let level = numbers; Array.isArray(level); level = level[0]) shape.push((row = level).length);
  if (typeof row?.[0] !== "number") return undefined;
  const first = row.slice(0, MOST_CELLS);
  const largest = Math.max(...first.map(Math.abs)) || 1;
  const cell = (x) =>
    make("i", { style: { height: percent(Math.abs(x) / largest / 2), [x < 0 ? "top" : "bottom"]: "50%" } });
  return [
    make("p", {}, `${shape.join(" × ")} numbers. The first ${first.length}:`),
    make("div", { className: "vector", ariaHidden: "true" }, ...first.map((x) => make("span", {}, cell(x)))),
  ];
}
