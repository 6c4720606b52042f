// Shows Markdown. The server parses it into blocks of events, which `src/http/markdown.rs` describes.

import { copyButton, element } from "./dom.js";
import { call } from "./server.js";

const MIN_PAUSE_MS = 50;

// Gives the element to insert, and the one that takes its children.
function open({ tag, href, start, align, language, checked }) {
  if (tag === "pre") {
    const code = element("code");
    const copy = copyButton("Copy code", () => code.textContent.replace(/\n$/, ""));
    const caption = element("figcaption", {}, element("span", {}, language), copy);
    return [element("figure", { className: "code" }, caption, element("pre", { tabIndex: 0 }, code)), code];
  }
  const made = element(tag);
  if (tag === "table") return [element("div", { className: "table", tabIndex: 0 }, made), made];
  if (tag === "a") Object.assign(made, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (tag === "input") Object.assign(made, { type: "checkbox", checked, disabled: true });
  if (tag === "ol") made.start = start;
  if (align) made.style.textAlign = align;
  return [made, made];
}

function build(events) {
  const parents = [element("div", { dir: "auto" })];
  for (const event of events) {
    if (event === null) parents.pop();
    else if (typeof event === "string") parents.at(-1).append(event);
    else {
      const [outer, inner] = open(event);
      parents.at(-1).append(outer);
      parents.push(inner);
    }
  }
  return parents[0];
}

// Gives a function that makes `target` show a text, and may be called for every token. Blocks that have not changed
// keep their elements, and so a selection. Without the server, the text is shown as it is.
export function markdownIn(target) {
  let [wanted, parsed, shown, isBusy] = ["", "", [], false];
  const plain = (text) => [[{ tag: "div" }, text, null]];

  function show(blocks) {
    const keys = blocks.map((block) => JSON.stringify(block));
    keys.forEach((key, at) => {
      if (key === shown[at]) return;
      if (at < shown.length) target.children[at].replaceWith(build(blocks[at]));
      else target.append(build(blocks[at]));
    });
    while (target.children.length > keys.length) target.lastChild.remove();
    shown = keys;
  }

  return async (text) => {
    wanted = text;
    if (isBusy) return;
    isBusy = true;
    while (parsed !== wanted) {
      const started = performance.now();
      parsed = wanted;
      target.ariaBusy = "true";
      const reply = await call("page/markdown", { text: parsed })
        .then((response) => response.json())
        .catch(() => null);
      show(reply?.blocks ?? plain(parsed));
      // A long text is parsed less often, so that this takes at most a fifth of the time.
      const pause = Math.max(MIN_PAUSE_MS, 4 * (performance.now() - started));
      await new Promise((resolve) => setTimeout(resolve, Math.min(pause, 2000)));
    }
    target.ariaBusy = "false";
    isBusy = false;
  };
}
