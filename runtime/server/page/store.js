// Keeps conversations in IndexedDB, which unlike localStorage has room for images. Other tabs hear of each change.

import { byId, setText } from "./dom.js";

const tabs = new BroadcastChannel("conversations");
const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let database;
function open() {
  const request = indexedDB.open("sinter", 1);
  // Titles lie apart, so that listing them reads no images.
  request.onupgradeneeded = () => {
    for (const name of ["titles", "conversations", "preferences"]) {
      request.result.createObjectStore(name, { keyPath: "id" });
    }
  };
  return settled(request);
}

// Gives the result of the request that `work` returns. If storage fails, the page says so and goes on without it.
async function transact(mode, work) {
  try {
    const opened = await (database ??= open());
    const transaction = opened.transaction(opened.objectStoreNames, mode);
    const request = work((name) => transaction.objectStore(name));
    await settled(transaction);
    if (mode === "readwrite") setText(byId("storage-problem"), "");
    return request.result;
  } catch (error) {
    const advice = "Delete some, or let this site store data.";
    setText(byId("storage-problem"), `This browser is not keeping conversations (${error?.name}). ${advice}`);
  }
}

export async function titles() {
  const all = (await transact("readonly", (store) => store("titles").getAll())) ?? [];
  return all.sort((a, b) => b.changed - a.changed);
}

export const load = (id) => transact("readonly", (store) => store("conversations").get(id));

export async function save(conversation) {
  const { id, title, changed } = conversation;
  await transact("readwrite", (store) => {
    store("titles").put({ id, title, changed });
    return store("conversations").put(conversation);
  });
  tabs.postMessage(id);
}

export async function remove(id) {
  await transact("readwrite", (store) => {
    store("titles").delete(id);
    return store("conversations").delete(id);
  });
  tabs.postMessage(id);
}

export const loadSettings = async () =>
  (await transact("readonly", (store) => store("preferences").get("settings")))?.value;
export const saveSettings = (value) =>
  transact("readwrite", (store) => store("preferences").put({ id: "settings", value }));

export function onChangeElsewhere(listener) {
  tabs.onmessage = ({ data }) => listener(data);
}
