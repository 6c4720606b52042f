// The status view: plots of the last two minutes of `/metrics`, and the memory plan.

import { byId, element, setText } from "./dom.js";

const WINDOW_SECONDS = 120;
const percent = (share) => `${Math.round(100 * share)}%`;

function size(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), 3);
  return `${(bytes / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB"][power - 1]}`;
}

// The least of 1, 2 and 5 times a power of ten that is not below `value`.
function roundUp(value) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 2, 5, 10].find((step) => step * scale >= value) * scale;
}

// A rate is that of the last second in which anything was looked up.
const hitRate = (hits, lookups, absent) => ({
  format: percent,
  top: () => 1,
  value: (now, before, last) =>
    now[lookups] > before[lookups]
      ? (now[hits] - before[hits]) / (now[lookups] - before[lookups])
      : (last ?? now[hits] / now[lookups]),
  hint: (now) =>
    now[lookups]
      ? `${percent(now[hits] / now[lookups])} since the model loaded`
      : Number.isNaN(now[lookups])
        ? absent
        : "Nothing looked up yet",
});

const plots = Object.entries({
  speed: {
    title: "Tokens a second",
    format: (speed) => speed.toLocaleString(undefined, { maximumFractionDigits: 1 }),
    top: roundUp,
    value: (now, before) => (now.generated - before.generated) / (now.seconds - before.seconds),
    hint: () => "Generated, over all requests",
  },
  prefix: { title: "Prefix cache hits", ...hitRate("prefixHits", "prefixLookups") },
  experts: { title: "Expert cache hits", ...hitRate("expertHits", "expertLookups", "No experts are offloaded") },
  pages: {
    title: "KV cache in use",
    format: percent,
    top: () => 1,
    value: (now) => now.running + now.cached,
    hint: (now) => `${percent(now.running)} by running requests, the rest by prefixes`,
  },
  snapshots: {
    title: "Snapshots in host memory",
    format: size,
    top: (bytes) => 2 ** Math.ceil(Math.log2(Math.max(bytes, 1 << 20))),
    value: (now) => now.snapshotBytes,
    hint: (now) => (now.diskBytes ? `The prefix cache has ${size(now.diskBytes)} on disk` : "Kept by the prefix cache"),
  },
}).map(([id, plot]) => {
  const figure = Object.assign(byId("plot").content.firstElementChild.cloneNode(true), { id: `plot-${id}` });
  figure.querySelector("h2").append(plot.title);
  byId("plots").append(figure);
  return { ...plot, figure, points: [] };
});

function draw({ figure, points, title, format, top, hint }, now) {
  const known = points.filter(({ value }) => Number.isFinite(value));
  const peak = Math.max(0, ...known.map(({ value }) => value));
  // Where a value is unknown, the line breaks.
  const runs = [[]];
  for (const { seconds, value } of points) {
    if (!Number.isFinite(value)) runs.push([]);
    else
      runs
        .at(-1)
        .push([WINDOW_SECONDS + seconds - now.seconds, 100 - (100 * value) / top(peak)].map((x) => x.toFixed(1)));
  }
  const drawn = runs.filter((run) => run.length);
  const part = (selector) => figure.querySelector(selector);
  part(".line").setAttribute("d", drawn.map((run) => `M${run[0]}L${run.join(" ")}`).join(""));
  part(".area").setAttribute("d", drawn.map((run) => `M${run[0][0]},100L${run.join(" ")}V100Z`).join(""));
  part("svg").ariaLabel = `${title} over the last two minutes: at most ${format(peak)}`;
  setText(part(".top"), format(top(peak)));
  setText(part("b"), Number.isFinite(points.at(-1).value) ? format(points.at(-1).value) : "–");
  setText(part(".hint"), hint(now));
}

let shownPlan;
function showPlan(lines) {
  const found = lines.map((line) => line.match(/^sinter:memory_bytes\{.*,place="(\w+)",part="([^"]*)"\} (\d+)$/));
  const parts = found.filter(Boolean).map(([, place, name, bytes]) => ({ place, name, bytes: Number(bytes) }));
  parts.sort((a, b) => b.bytes - a.bytes || a.name.localeCompare(b.name));
  if (shownPlan === (shownPlan = JSON.stringify(parts))) return;
  const figures = Object.entries({ device: "GPU memory", host: "Host memory" }).flatMap(([place, title]) => {
    const own = parts.filter((part) => part.place === place && part.bytes);
    const max = own.reduce((sum, part) => sum + part.bytes, 0);
    const rows = own.map(({ name, bytes }) => {
      const cells = [name, element("progress", { max, value: bytes, ariaHidden: "true" }), size(bytes)];
      return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
    });
    const caption = [
      element("h2", {}, title),
      element("b", {}, size(max)),
      element("span", { className: "hint" }, "As planned at load"),
    ];
    return max ? element("figure", {}, element("figcaption", {}, ...caption), element("table", {}, ...rows)) : [];
  });
  byId("memory").replaceChildren(...figures);
}

let before = null;

// Takes the text of `/metrics`, and the card of the model that it is about.
export function record(text, card) {
  const lines = text.split("\n");
  const metric = (name) =>
    Number(
      lines
        .find((line) => line.startsWith(`${name}{`))
        ?.split(" ")
        .pop(),
    );
  const now = {
    model: card?.id,
    seconds: performance.now() / 1000,
    generated: metric("vllm:generation_tokens_total"),
    prefixHits: metric("vllm:prefix_cache_hits_total"),
    prefixLookups: metric("vllm:prefix_cache_queries_total"),
    expertHits: metric("sinter:expert_cache_hits_total"),
    expertLookups: metric("sinter:expert_cache_hits_total") + metric("sinter:expert_cache_misses_total"),
    running: metric("vllm:kv_cache_usage_perc"),
    cached: metric("sinter:pages_cached") / Math.max(metric("sinter:pages"), 1),
    snapshotBytes: metric("sinter:snapshot_bytes"),
    diskBytes: metric("sinter:prefix_cache_disk_bytes"),
  };
  // The counters start again whenever a model loads.
  const continues = before && before.model === now.model && before.generated <= now.generated;
  for (const plot of plots) {
    const last = plot.points.at(-1)?.value;
    const value = continues ? plot.value(now, before, Number.isFinite(last) ? last : undefined) : NaN;
    plot.points = [
      ...plot.points.filter(({ seconds }) => seconds >= now.seconds - WINDOW_SECONDS),
      { seconds: now.seconds, value },
    ];
    draw(plot, now);
  }
  before = now;
  showPlan(lines);
  setText(byId("running"), String(metric("vllm:num_requests_running")));
  setText(byId("waiting"), String(metric("vllm:num_requests_waiting")));
  setText(byId("generated"), now.generated.toLocaleString());
  setText(byId("context"), card?.max_model_len?.toLocaleString() ?? "–");
}

export function recordGap() {
  before = null;
}
