// Builds elements. Text enters the page as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function icon(name) {
  return Object.assign(byId("icons").content.querySelector(`.${name}`).cloneNode(true), { ariaHidden: "true" });
}

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", title: label, ariaLabel: label, onclick }, icon(name));
}

// Writing the same text again would lose a selection in it, and make a screen reader repeat it.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function announce(text) {
  byId("announcement").textContent = text;
}

// Browsers offer `navigator.clipboard` only to HTTPS and loopback, which a phone on the local network is not.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!isCopied) throw new Error("The browser refused to copy.");
}

export function copyButton(label, readText) {
  const button = iconButton("copy", label, async () => {
    try {
      await copy(readText());
    } catch (error) {
      return alert(error.message);
    }
    announce("Copied");
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

// A touch keyboard has no Shift+Enter, so there Enter starts a new line.
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;
