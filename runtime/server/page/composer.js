// The box for the next message, and its images.

import { announce, byId, element, submitOnEnter } from "./dom.js";

// Shows each image above the text, where a click removes it.
function attach(files) {
  if (byId("attach").hidden) return;
  for (const file of [...files].filter((file) => file.type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.onload = () => {
      const image = element("img", { src: reader.result, alt: `Remove ${file.name}` });
      const button = element("button", { type: "button", title: image.alt }, image);
      button.onclick = () => {
        button.remove();
        byId("text").focus();
      };
      byId("attached").append(button);
      announce(`Attached ${file.name}`);
    };
    reader.readAsDataURL(file);
  }
}

// `send` takes the text and the images' data URLs, and says whether it accepted them.
export function onMessage(send) {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const [text, images] = [
      byId("text").value,
      [...byId("attached").querySelectorAll("img")].map((image) => image.src),
    ];
    if (!(text.trim() || images.length) || !send(text, images)) return;
    byId("text").value = "";
    byId("attached").replaceChildren();
  };
}

submitOnEnter(byId("text"));
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("text").onpaste = ({ clipboardData }) => attach(clipboardData.files);
byId("chat").ondragover = byId("chat").ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(event.dataTransfer.files);
};
