// The dialog for the system prompt and sampling. A field's name is that of its parameter in a request.

import { byId } from "./dom.js";

const fields = [...byId("settings-form").elements].filter((field) => field.name);

function read(field) {
  if (field.type === "number") return field.valueAsNumber;
  return field.tagName === "SELECT" ? field.value === "true" : field.value;
}

export function editSettings(settings, onSave) {
  fields.forEach((field) => (field.value = settings[field.name] ?? ""));
  byId("settings-form").onsubmit = () => {
    onSave(Object.fromEntries(fields.filter((field) => field.value).map((field) => [field.name, read(field)])));
  };
  byId("settings").showModal();
}

byId("cancel-settings").onclick = () => byId("settings").close();
