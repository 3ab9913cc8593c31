// Makes the controls of a form. Each maker adds its nodes to a list, and returns a function that reads the value.

import { make, media, Mistake } from "./dom.js";

const MEDIA = {
  image: { called: "an image", types: /^image\//, sample: "photo.png" },
  audio: { called: "a recording", types: /^(audio\/|video\/|application\/ogg$)/, sample: "speech.mp3" },
  video: { called: "a video", types: /^(video\/|image\/gif$|application\/ogg$)/ },
};

export const isText = (value) => typeof value === "string";
export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

export function labelled(nodes, control, hint = "", name = control.name) {
  nodes.push(make("label", {}, `${name} `, make("small", {}, hint), control));
  return control;
}

export const textBox = (name, rows, value = "") => make("textarea", { name, rows, value, dir: "auto" });

export const codeBox = (name, rows, value = "") =>
  make("textarea", { name, rows, value, className: "code", spellcheck: false });

export function parsed(control, name = control.name) {
  // A long integer, such as a seed, is kept as written, because a Number would round it.
  const exact = (_, value, { source } = {}) =>
    /^-?\d{16,}$/.test(source) && JSON.rawJSON ? JSON.rawJSON(source) : value;
  try {
    return JSON.parse(control.value, exact);
  } catch (error) {
    throw new Mistake(`${name} is not valid JSON: ${error.message}`, control);
  }
}

export function parsedObject(control, name) {
  const value = parsed(control, name);
  if (!isObject(value)) throw new Mistake(`${name} must be a JSON object, in braces.`, control);
  return value;
}

export function requireText(control) {
  if (!control.value.trim()) throw new Mistake(`Write something in “${control.name}” first.`, control);
}

// Adds the control that suits the example. An optional one that is left blank reads as undefined.
export function field(nodes, name, example, { rows = 1, isOptional = false } = {}) {
  let [control, hint, read] = [undefined, "", () => control.value];
  if (typeof example === "number") {
    control = make("input", { name, type: "number", step: "any", value: example });
    read = () => control.valueAsNumber;
  } else if (isText(example)) {
    control = textBox(name, rows, example);
  } else if (Array.isArray(example) && example.every(isText)) {
    control = textBox(name, example.length + 1, example.join("\n"));
    [hint, read] = ["one to a line", () => control.value.split("\n").filter((line) => line.trim())];
  } else {
    control = codeBox(name, 4, JSON.stringify(example));
    [hint, read] = ["JSON", () => parsed(control)];
  }
  labelled(nodes, control, hint);
  return () => {
    if (isOptional && !control.value.trim()) return undefined;
    requireText(control);
    return read();
  };
}

// With no medium, any file is taken. A file that stands `inPlaceOf` another field is optional.
export async function fileField(nodes, medium, inPlaceOf) {
  const input = make("input", { type: "file", name: "file", accept: medium ? `${medium}/*` : "" });
  const preview = make("div", { className: "preview" });
  const sample = inPlaceOf ? undefined : await sampleFile(medium);
  const chosen = () => input.files[0] ?? sample;
  input.onchange = () => {
    const [file, fault] = [chosen(), faultOf(chosen(), medium)];
    if (fault) preview.replaceChildren(make("p", { className: "fault" }, fault));
    else preview.replaceChildren(/^(image|audio)\//.test(file?.type) ? media(file, "The input") : "");
  };
  input.onchange();
  const link = sample && make("a", { href: `ui/sample-${medium}`, download: sample.name }, "the sample");
  const hint = link ? ["until you choose one, it is ", link] : inPlaceOf ? [`in place of ${inPlaceOf}`] : [];
  nodes.push(make("label", {}, `${medium || "file"} `, make("small", {}, ...hint), input), preview);
  return () => {
    const fault = chosen() ? faultOf(chosen(), medium) : !inPlaceOf && "Choose a file first.";
    if (fault) throw new Mistake(fault, input);
    return chosen();
  };
}

// A browser tells a file's type from its name. One of no known type is left for the server to judge.
function faultOf(file, medium) {
  if (file?.size === 0) return `${file.name} is empty.`;
  const isTyped = file?.type && file.type !== "application/octet-stream";
  const wanted = MEDIA[medium];
  return isTyped && wanted && !wanted.types.test(file.type) ? `${file.name} is not ${wanted.called}.` : "";
}

async function sampleFile(medium) {
  const name = MEDIA[medium]?.sample;
  const blob = name && (await (await fetch(`ui/sample-${medium}`)).blob());
  return blob && new File([blob], name, { type: blob.type });
}
