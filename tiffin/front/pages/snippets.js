// Shows a request as curl and Python. Each quotes whatever was typed, and names the key's variable, never the key.

import { make } from "./dom.js";
import { typeOf } from "./server.js";

export const KEY_IN_CURL = '-H "Authorization: Bearer $TIFFIN_API_KEY"';

const inShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const outputName = (accept) => `answer.${accept.split("/")[1]}`;

function inPython(value) {
  if (Array.isArray(value)) return `[${value.map(inPython).join(", ")}]`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object" || JSON.isRawJSON?.(value)) return JSON.stringify(value);
  const members = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${members.map(([key, each]) => `${inPython(key)}: ${inPython(each)}`).join(", ")}}`;
}

function curl(url, { accept, json, file, parameters }, keyed) {
  const parts = [`curl ${json?.stream ? "-N " : ""}${inShell(url)}`];
  if (keyed) parts.push(KEY_IN_CURL);
  if (accept) parts.push(`-H 'Accept: ${accept}' -o ${outputName(accept)}`);
  if (!file) {
    parts.push("-H 'Content-Type: application/json'", `-d ${inShell(JSON.stringify(json))}`);
  } else if (parameters) {
    parts.push(`-F ${inShell(`file=@"./${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
    parts.push(`--form-string ${inShell(`parameters=${JSON.stringify(parameters)}`)}`);
  } else {
    parts.push(`-H ${inShell(`Content-Type: ${typeOf(file)}`)}`, `--data-binary ${inShell(`@./${file.name}`)}`);
  }
  return parts.join(" \\\n  ");
}

function python(url, { accept, json, file, parameters }, keyed) {
  const headers = [
    ...(keyed ? ['"Authorization": "Bearer " + os.environ["TIFFIN_API_KEY"]'] : []),
    ...(accept ? [`"Accept": "${accept}"`] : []),
    ...(file && !parameters ? [`"Content-Type": ${inPython(typeOf(file))}`] : []),
  ];
  const opened = file && `open(${inPython(file.name)}, "rb")`;
  const given = [inPython(url), ...(headers.length ? [`headers={${headers.join(", ")}}`] : [])];
  if (!file) given.push(`json=${inPython(json)}`, ...(json.stream ? ["stream=True"] : []));
  else if (!parameters) given.push(`data=${opened}`);
  else given.push(`files={"file": ${opened}}`, `data={"parameters": ${inPython(JSON.stringify(parameters))}}`);

  let ending = "print(response.json())";
  if (accept) ending = `open("${outputName(accept)}", "wb").write(response.content)`;
  if (json?.stream) ending = "for line in response.iter_lines():\n    print(line.decode())";
  const call = `response = requests.post(\n${given.map((each) => `    ${each},\n`).join("")})`;
  return `${keyed ? "import os\n" : ""}import requests\n\n${call}\n${ending}`;
}

export function snippets(request, keyed) {
  const url = new URL(request.path, document.baseURI).href;
  return [block("curl", curl(url, request, keyed)), block("Python", python(url, request, keyed))];
}

function block(name, code) {
  const listing = make("pre", { id: name.toLowerCase(), tabIndex: 0 }, code);
  const copy = make("button", { type: "button", ariaLabel: `Copy the ${name}` }, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(listing);
    document.execCommand("copy"); // The newer clipboard API is missing on plain HTTP.
    copy.textContent = "Copied";
  };
  return make("div", { className: "snippet" }, make("h3", {}, name), copy, listing);
}
