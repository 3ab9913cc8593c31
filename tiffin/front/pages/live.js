// Plots what /stats counts each second, whoever the callers are, and sends a burst to show it at work.

import { byId, make, percent, rounded } from "./dom.js";
import { call, pause, post } from "./server.js";

const SECONDS_SHOWN = 30;
const LANES = 6; // A browser opens no more connections than this to one server.
const PLOTS = [
  { title: "Mean batch size", unit: "items", of: (change) => change.items / change.forward_passes },
  { title: "Queue time", unit: "ms", of: (change) => (1000 * change.queue_seconds) / change.requests },
  { title: "Throughput", unit: "requests/s", of: (change) => change.requests / change.time },
];

function chart({ title, unit, of }) {
  const values = Array(SECONDS_SHOWN).fill(0);
  const columns = values.map(() => make("i"));
  const [peak, plot] = [make("b", {}, "0"), make("div", { role: "img" }, ...columns)];
  plot.ariaLabel = `${title} in each of the last ${SECONDS_SHOWN} seconds`;
  const scale = [make("small", {}, "peak "), peak, make("small", {}, ` ${unit}`)];
  byId("charts").append(make("figure", {}, make("figcaption", {}, title), plot, ...scale));
  return (change) => {
    const value = of(change);
    values.shift();
    values.push(value > 0 && Number.isFinite(value) ? value : 0);
    const highest = Math.max(...values);
    columns.forEach((column, at) => (column.style.height = percent(values[at] / (highest || 1))));
    peak.textContent = highest ? rounded(highest) : "0";
  };
}

// `onAway` is called while the server does not answer, and `onBack` after any gap.
export async function keepPlotting(onAway, onBack) {
  const charts = PLOTS.map(chart);
  for (let before; ; await pause(1000)) {
    const now = document.hidden ? undefined : await totals();
    if (!now && !document.hidden) onAway();
    if (now && !before) onBack();
    if (now && before) {
      const change = Object.fromEntries(Object.keys(now).map((name) => [name, now[name] - before[name]]));
      charts.forEach((add) => add(change));
    }
    before = now;
  }
}

async function totals() {
  try {
    return { ...(await (await call("stats")).json()), time: performance.now() / 1000 };
  } catch (error) {
    if (error.status === 401) location.reload(); // The server has a new key.
    return undefined;
  }
}

// Sends the request alone, then many times over, and says how the two compare if any shared a pass.
export async function burst(request, count, statsPath, signal) {
  const whole = request.json?.stream ? { ...request, json: { ...request.json, stream: false } } : request;
  async function timed(requests, lanes) {
    const [started, sizes] = [performance.now(), []];
    let left = requests;
    async function lane() {
      while (left-- > 0) {
        const response = await post(whole, signal).catch((error) => ((left = 0), Promise.reject(error)));
        await response.arrayBuffer();
        sizes.push(Number(response.headers.get("X-Batch-Size")));
      }
    }
    await Promise.all(Array.from({ length: lanes }, lane));
    return { each: (performance.now() - started) / requests, largest: Math.max(...sizes) };
  }
  await timed(1, 1); // A model's first answer is slow, which would flatter the burst.
  const [alone, together] = [await timed(Math.ceil(count / 12), 1), await timed(count, LANES)];
  const sent = `${count} requests, ${LANES} at a time,`;
  // A request of several inputs is a batch even alone. With no sharing, any gain would be the network's.
  if (together.largest <= alone.largest) {
    const { summary } = await (await call(statsPath, { signal })).json();
    return `${sent} made no larger batch than one alone. Of all its requests so far, the server says: ${summary}`;
  }
  return (
    `${sent} ran in passes of up to ${together.largest}: ` +
    `an answer every ${rounded(together.each)} ms, against ${rounded(alone.each)} ms one by one. ` +
    "For more clients than a browser allows, run tiffin bench."
  );
}
