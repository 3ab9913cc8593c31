// Every node is made here, and children are appended as text, so nothing that a caller or a model wrote is parsed.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}

// This is a mistake in what the user typed or chose, and the control that holds it.
export class Mistake extends Error {
  constructor(message, control) {
    super(message);
    this.control = control;
  }
}

export const percent = (share) => `${(100 * share).toFixed(2)}%`;

export const rounded = (number) => (number >= 10 ? Math.round(number).toString() : number.toFixed(1));

// Returns an image, or a player for a sound.
export function media(blob, description) {
  const src = URL.createObjectURL(blob);
  if (blob.type.startsWith("audio/")) return make("audio", { src, controls: true, ariaLabel: description });
  const image = make("img", { src, alt: description, onload: () => URL.revokeObjectURL(src) });
  image.onerror = () => image.replaceWith(make("small", {}, "This browser cannot show the image."));
  return image;
}
