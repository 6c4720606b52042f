// The chat page: which conversation is open, the replies that are running, and what the server offers.

import { onMessage } from "./composer.js";
import { append, choose, create, request } from "./conversation.js";
import { announce, byId, element, icon, iconButton, isTouch, setText } from "./dom.js";
import { call, complete, useKey } from "./server.js";
import { editSettings } from "./settings.js";
import * as status from "./status.js";
import * as store from "./store.js";
import * as transcript from "./transcript.js";

const POLL_MS = 1000;
const SAVE_MS = 1000;

let current = create({});
let cards = [];
// By the id of their conversation. A reply goes on while another conversation is open.
const running = new Map();

const focusText = () => isTouch() || byId("text").focus();
// Without a choice that the server offers, requests go to the model that is loaded.
const loadedCard = () => cards.find((card) => card.status !== "unloaded");
const chosenCard = () => cards.find((card) => card.id === current.settings.model) ?? loadedCard() ?? cards[0];

const actions = {
  regenerate: (message) => reply(current, message.parent),
  edit: ({ parent, images }, text) => ask(parent, text, images),
  choose(message) {
    choose(current, message);
    store.save(current);
    showConversation();
  },
};

function showConversation() {
  const run = running.get(current.id);
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = Boolean(run);
  byId("stop").hidden = !run;
  if (hadFocus) focusText();
  document.title = current.title ? `${current.title} · Sinter` : "Sinter";
  transcript.show(current, run?.message, actions);
}

let listed;
async function showTitles() {
  const titles = await store.titles();
  if (listed === (listed = JSON.stringify([current.id, titles]))) return;
  const items = titles.map(({ id, title }) => {
    const link = element(
      "a",
      { href: `#${id}`, title, dir: "auto", ariaCurrent: id === current.id ? "page" : null },
      title,
    );
    link.onclick = () => showView("chat");
    return element(
      "li",
      {},
      link,
      iconButton("bin", `Delete ${title}`, () => remove(id, title)),
    );
  });
  byId("conversations").replaceChildren(...items);
}

function showModels() {
  const [picker, card] = [byId("model"), chosenCard()];
  const ids = cards.map(({ id }) => id);
  if (String(ids) !== String([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...ids.map((id) => new Option(id, id)));
  }
  if (!card) return;
  if (picker.value !== card.id) picker.value = card.id;
  picker.disabled = cards.length < 2;
  const seesImages = card.input_modalities?.includes("image");
  byId("attach").hidden = !seesImages;
  const context = card.max_model_len && `${card.max_model_len.toLocaleString()} tokens of context`;
  const facts = [context, seesImages && "takes images", card.status !== "loaded" && "loads with your first message"];
  setText(byId("abilities"), [card.id, ...facts].filter(Boolean).join(" · "));
}

function showView(name) {
  for (const view of ["chat", "status"]) {
    byId(view).hidden = view !== name;
    byId(`show-${view}`).ariaPressed = view === name;
  }
  byId("sidebar").hidePopover();
}

// The address names the open conversation, so that reloading and going back work.
async function openAddressed() {
  const id = location.hash.slice(1);
  const found = running.get(id)?.conversation ?? (id && (await store.load(id)));
  const conversation = found || create((await store.loadSettings()) ?? current.settings);
  if (id !== location.hash.slice(1)) return;
  // A reply may have started meanwhile.
  current = running.get(id)?.conversation ?? conversation;
  showConversation();
  showModels();
  showTitles();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname);
  showView("chat");
  focusText();
  return openAddressed();
}

async function remove(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  const run = running.get(id);
  running.delete(id);
  run?.controller.abort();
  await store.remove(id);
  if (id === current.id) return startNew();
  await showTitles();
  byId("new-chat").focus();
}

function changeSettings(settings) {
  current.settings = settings;
  store.saveSettings(settings);
  if (current.messages.length) store.save(current);
  showModels();
}

function ask(parent, text, images) {
  if (running.has(current.id)) return false;
  if (!current.messages.length) history.replaceState(null, "", `#${current.id}`);
  reply(current, append(current, parent, { role: "user", text, images }).index);
  return true;
}

async function reply(conversation, parent) {
  conversation.settings = { ...conversation.settings, model: chosenCard()?.id ?? conversation.settings.model };
  const message = append(conversation, parent, { role: "assistant", text: "", reasoning: "" });
  const controller = new AbortController();
  running.set(conversation.id, { conversation, message, controller });
  showConversation();
  transcript.followEnd();
  focusText();
  announce("Writing a reply");
  store.save(conversation).then(showTitles);
  // A conversation that has been deleted is no longer running, and must not be saved again.
  const save = () => running.has(conversation.id) && store.save(conversation);
  const saving = setInterval(save, SAVE_MS);
  let firstToken;
  try {
    for await (const { choices, usage } of complete(request(conversation, parent), controller.signal)) {
      const { delta = {}, finish_reason } = choices[0] ?? {};
      if (delta.content || delta.reasoning_content) firstToken ??= performance.now();
      message.text += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (finish_reason) message.ending = finish_reason;
      if (usage) message.usage = usage;
      const seconds = (performance.now() - firstToken) / 1000;
      if (usage && seconds > 0.1) message.speed = (usage.completion_tokens - 1) / seconds;
      transcript.showProgress(message);
    }
  } catch (error) {
    Object.assign(
      message,
      controller.signal.aborted ? { ending: "stopped" } : { ending: "error", error: error.message },
    );
  }
  clearInterval(saving);
  save();
  running.delete(conversation.id);
  announce(message.error ?? (message.ending === "stopped" ? "Stopped" : "The reply is complete"));
  showConversation();
}

// The server logs each refusal but those of `/health`, so after one the page asks for nothing else until it may.
async function poll(hasFailed = false) {
  try {
    if (hasFailed) await call("health");
    cards = (await (await call("v1/models")).json()).data;
    status.record(await (await call("metrics")).text(), loadedCard());
    showModels();
    setText(byId("server-problem"), "");
    if (hasFailed && !byId("log").querySelector("form")) {
      transcript.forget();
      showConversation();
    }
    setTimeout(poll, POLL_MS);
  } catch (error) {
    status.recordGap();
    if (error.status !== 401) {
      setText(byId("server-problem"), error.message);
      return setTimeout(poll, POLL_MS, true);
    }
    setText(byId("server-problem"), byId("key").value && "That is not the server's key.");
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

for (const holder of document.querySelectorAll("[data-icon]")) holder.prepend(icon(holder.dataset.icon));
onMessage((text, images) => ask(current.last, text, images));
byId("stop").onclick = () => running.get(current.id)?.controller.abort();
byId("new-chat").onclick = startNew;
byId("show-chat").onclick = () => showView("chat");
byId("show-status").onclick = () => showView("status");
byId("model").onchange = ({ target }) => changeSettings({ ...current.settings, model: target.value });
byId("show-settings").onclick = () =>
  editSettings(current.settings, (settings) => changeSettings({ model: current.settings.model, ...settings }));
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  byId("key-form").hidden = true;
  focusText();
  poll(true);
};
document.onkeydown = (event) => {
  if (event.isComposing || byId("settings").open) return;
  if (event.key === "Escape" && !byId("sidebar").matches(":popover-open")) byId("stop").click();
  if (event.key.toLowerCase() === "o" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    startNew();
  }
};
window.onhashchange = async () => {
  await openAddressed();
  transcript.followEnd();
  focusText();
};
store.onChangeElsewhere((id) => (id === current.id ? openAddressed() : showTitles()));
await openAddressed();
poll();
