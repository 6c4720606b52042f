// Whatever the model or the user wrote enters the page as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
let messages = [];
let running = null;
let lastSample = null;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-row").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unfinished + part.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: ")) yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

// Shows each file above the composer, where a click removes it.
function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.addEventListener("load", () => {
      const button = Object.assign(add(byId("attached"), "button"), { title: `Remove ${file.name}` });
      Object.assign(add(button, "img"), { src: reader.result, alt: file.name });
      button.addEventListener("click", () => button.remove());
    });
    reader.readAsDataURL(file);
  }
}

async function send(text, images) {
  const log = byId("log");
  const conversation = messages;
  const parts = images.map((image) => ({ type: "image_url", image_url: { url: image.src } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  add(log, "article", "user", text).prepend(...images);
  const article = add(log, "article");
  const fold = Object.assign(add(article, "details"), { hidden: true });
  add(fold, "summary", "", "Reasoning");
  const [reasoning, answer, note] = [add(fold, "div"), add(article, "div"), add(article, "small")];
  log.scrollTop = log.scrollHeight;
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const request = { messages: [...conversation, question], stream: true, stream_options: { include_usage: true } };
    const options = { method: "POST", body: JSON.stringify(request), signal: running.signal };
    for await (const chunk of chunks(await call("v1/chat/completions", options))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
      if (delta.reasoning_content) {
        fold.hidden = false;
        reasoning.append(delta.reasoning_content);
      }
      if (delta.content) answer.append(delta.content);
      if (finish_reason === "length") note.append("Cut off at the token limit. ");
      if (chunk.usage) {
        const { prompt_tokens, completion_tokens, prompt_tokens_details: { cached_tokens } } = chunk.usage;
        note.append(`${prompt_tokens} tokens in (${cached_tokens} cached), ${completion_tokens} out`);
      }
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") return add(article, "div", "error", error.message);
    note.append("Stopped");
  } finally {
    running = null;
    byId("send").textContent = "Send";
  }
  const reply = { role: "assistant", content: answer.textContent, reasoning_content: reasoning.textContent || null };
  conversation.push(question, reply);
}

function size(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), 3);
  return `${(bytes / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB"][power - 1]}`;
}

function showMemory(lines, snapshotBytes) {
  const planned = lines.map((line) => line.match(/^sinter:memory_bytes\{.*,place="(\w+)",part="([^"]*)"\} (\d+)$/));
  const rows = [...planned.filter(Boolean).map((found) => found.slice(1)), ["host", "snapshots in use", snapshotBytes]];
  byId("parts").replaceChildren();
  for (const [place, part, bytes] of rows) {
    const row = add(byId("parts"), "tr");
    [place, part, size(bytes)].forEach((text) => add(row, "td", "", text));
  }
}

async function refresh() {
  try {
    const model = (await (await call("v1/models")).json()).data[0];
    byId("attach").hidden = !model.input_modalities.includes("image");
    const lines = (await (await call("metrics")).text()).split("\n");
    const metric = (name) => Number(lines.find((line) => line.startsWith(`${name}{`))?.split(" ").pop());
    const percent = (share) => `${(100 * (share || 0)).toFixed(0)}%`;
    const sample = { tokens: metric("vllm:generation_tokens_total"), seconds: performance.now() / 1000 };
    const speed = lastSample ? (sample.tokens - lastSample.tokens) / (sample.seconds - lastSample.seconds) : 0;
    lastSample = sample;
    const [hits, misses] = ["hits", "misses"].map((kind) => metric(`sinter:expert_cache_${kind}_total`));
    byId("experts").parentElement.hidden = Number.isNaN(hits);
    showMemory(lines, metric("sinter:snapshot_bytes"));
    const figures = {
      model: model.id,
      speed: Math.max(speed, 0).toFixed(1),
      requests: `${metric("vllm:num_requests_running")} / ${metric("vllm:num_requests_waiting")}`,
      context: model.max_model_len.toLocaleString(),
      pages: percent(metric("vllm:kv_cache_usage_perc")),
      experts: percent(hits / (hits + misses)),
      hits: percent(metric("vllm:prefix_cache_hits_total") / metric("vllm:prefix_cache_queries_total")),
      status: "",
    };
    for (const [id, text] of Object.entries(figures)) byId(id).textContent = text;
  } catch (error) {
    byId("status").textContent = error.message;
  }
  setTimeout(refresh, 1000);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const [text, images] = [byId("text").value, [...byId("attached").querySelectorAll("img")]];
  byId("text").value = "";
  byId("attached").replaceChildren();
  if (text.trim() || images.length) send(text, images);
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
byId("text").addEventListener("paste", ({ clipboardData }) => {
  if (!byId("attach").hidden) attach([...clipboardData.files].filter((file) => file.type.startsWith("image/")));
});
byId("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("log").replaceChildren();
});
refresh();
