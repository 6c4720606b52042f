// A conversation is a tree, so that editing and regenerating lose nothing. Each message has the index of its `parent`,
// and `last` is the index of the message that ends the branch on show.

const TITLE_CHARACTERS = 80;
export const ROOT = -1;

export function create(settings) {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
  return { id, title: "", changed: 0, settings, messages: [], last: ROOT };
}

export function append(conversation, parent, fields) {
  const message = { index: conversation.messages.length, parent, ...fields };
  conversation.messages.push(message);
  conversation.last = message.index;
  conversation.changed = Date.now();
  conversation.title ||= [...message.text.trim().split("\n")[0]].slice(0, TITLE_CHARACTERS).join("") || "Image";
  return message;
}

export function branch({ messages, last }) {
  const found = [];
  for (let at = last; at !== ROOT; at = messages[at].parent) found.push(messages[at]);
  return found.reverse();
}

export const childrenOf = ({ messages }, parent) => messages.filter((message) => message.parent === parent);

// Shows the newest branch through `message`.
export function choose(conversation, message) {
  for (let at = message; at; at = childrenOf(conversation, at.index).at(-1)) conversation.last = at.index;
}

function forApi({ role, text, images, reasoning }) {
  if (role === "assistant") return { role, content: text, reasoning_content: reasoning || null };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
}

// Asks for the reply to the message `last`. An exchange that failed is left out, or it would fail every later one.
export function request(conversation, last) {
  const { system, model, ...sampling } = conversation.settings;
  const said = branch({ ...conversation, last });
  const hasFailed = (message) => message?.error && !message.text;
  const messages = said.filter((message, at) => !hasFailed(message) && !hasFailed(said[at + 1])).map(forApi);
  if (system) messages.unshift({ role: "system", content: system });
  return { model, messages, ...sampling };
}
