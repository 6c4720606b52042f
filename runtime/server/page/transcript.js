// Shows the messages of one branch, with their buttons.

import { branch, childrenOf } from "./conversation.js";
import { byId, copyButton, element, iconButton, setText, submitOnEnter } from "./dom.js";
import { markdownIn } from "./markdown.js";

// By message: its article, and the function that brings that up to date.
let views = new Map();

// The end stays in view as the text grows, until the user scrolls up.
const scroller = byId("scroller");
let [isFollowing, lastTop] = [true, 0];
scroller.addEventListener("scroll", () => {
  const gap = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  isFollowing = gap < 8 || (isFollowing && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const observer = new ResizeObserver(() => isFollowing && followEnd());
[scroller, byId("log")].forEach((target) => observer.observe(target));

export function followEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function note({ usage, speed, ending }, isRunning) {
  const counts =
    usage &&
    `${usage.prompt_tokens} tokens in (${usage.prompt_tokens_details.cached_tokens} cached), ${usage.completion_tokens} out`;
  // A reply with no ending was running when its tab was closed or reloaded, or runs in another.
  const endings = {
    length: "Cut off at the token limit",
    stopped: "Stopped",
    undefined: isRunning ? "" : "Unfinished",
  };
  return [endings[ending], counts, speed && `${speed.toFixed(1)} tok/s`].filter(Boolean).join(" · ");
}

function replyView(message, actions) {
  const [reasoning, answer] = [element("div", { dir: "auto" }), element("div", { className: "markdown" })];
  const fold = element("details", {}, element("summary", {}, "Reasoning"), reasoning);
  const [error, small] = [element("p", { className: "error" }), element("small")];
  const again = iconButton("again", "Regenerate", () => actions.regenerate(message));
  const footer = element(
    "footer",
    {},
    copyButton("Copy reply", () => message.text),
    again,
    small,
  );
  const article = element("article", { className: "assistant", ariaLabel: "Reply" }, fold, answer, error, footer);
  const showAnswer = markdownIn(answer);
  let reasoned = 0;
  function update(isRunning) {
    article.ariaBusy = isRunning;
    fold.hidden = !message.reasoning;
    if (reasoned < message.reasoning.length) reasoning.append(message.reasoning.slice(reasoned));
    reasoned = message.reasoning.length;
    showAnswer(message.text);
    setText(error, message.error ?? "");
    setText(small, note(message, isRunning));
  }
  return { article, footer, update, changers: [again] };
}

function questionView(message, actions) {
  const images = message.images.map((src) => element("img", { src, alt: "Attached image" }));
  const bubble = element("div", { className: "bubble", dir: "auto" }, ...images, message.text);
  const edit = iconButton("edit", "Edit", () => {
    const box = element("textarea", {
      value: message.text,
      ariaLabel: "Edited message",
      dir: "auto",
      required: !images.length,
    });
    const cancel = element("button", { type: "button", className: "outlined" }, "Cancel");
    const form = element("form", {}, box, cancel, element("button", { className: "primary" }, "Send"));
    cancel.onclick = () => {
      form.remove();
      edit.focus();
    };
    form.addEventListener("keydown", (event) => event.key === "Escape" && cancel.click());
    form.onsubmit = (event) => {
      event.preventDefault();
      actions.edit(message, box.value);
    };
    submitOnEnter(box);
    article.append(form);
    box.focus();
  });
  const footer = element(
    "footer",
    {},
    copyButton("Copy message", () => message.text),
    edit,
  );
  const article = element("article", { className: "user", ariaLabel: "Your message" }, bubble, footer);
  return { article, footer, update() {}, changers: [edit] };
}

function view(conversation, message, actions) {
  const made = (message.role === "user" ? questionView : replyView)(message, actions);
  const versions = childrenOf(conversation, message.parent);
  const at = versions.indexOf(message);
  if (versions.length === 1) return made;
  const step = (name, label, other) => {
    const button = iconButton(name, label, () => {
      actions.choose(other);
      // This button is gone, so the keyboard carries on from its like in the other version.
      const { footer } = views.get(other);
      (footer.querySelector(`button:enabled:has(.${name})`) ?? footer.querySelector("button:enabled")).focus();
    });
    if (other) made.changers.push(button);
    return Object.assign(button, { disabled: !other });
  };
  const steps = [step("before", "Previous version", versions[at - 1]), step("after", "Next version", versions[at + 1])];
  made.footer.prepend(element("span", { className: "versions" }, steps[0], `${at + 1}/${versions.length}`, steps[1]));
  return made;
}

// `running` is the reply that is being written, if any. Messages that are already on show keep their elements.
export function show(conversation, running, actions) {
  const kept = new Map(
    branch(conversation).map((message) => [message, views.get(message) ?? view(conversation, message, actions)]),
  );
  views.forEach(({ article }, message) => kept.has(message) || article.remove());
  views = kept;
  for (const [message, { article, update, changers }] of views) {
    if (!article.isConnected) byId("log").append(article);
    changers.forEach((button) => (button.disabled = Boolean(running)));
    update(message === running);
  }
  byId("welcome").hidden = views.size > 0;
}

export function showProgress(message) {
  views.get(message)?.update(true);
}

// For when the server can parse again what it could not before.
export function forget() {
  views.clear();
  byId("log").replaceChildren();
}
