// Calls the server that served the page.

// The key lasts as long as the tab. A browser that forbids storage throws here, and then it lasts until a reload.
let key = "";
try {
  key = sessionStorage.getItem("key") ?? "";
} catch {}

export function useKey(given) {
  key = given;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
}

// With a body the request is a POST. An error has the response's `status`, if there was one.
export async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const posted = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...posted }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const message = (await response.json().catch(() => null))?.error?.message ?? `HTTP status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// The chunks of a streamed chat completion.
export async function* complete(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const reader = (await call("v1/chat/completions", body, signal)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  const closed = (error) => {
    throw signal.aborted ? error : new Error("The connection closed before the reply ended.");
  };
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(closed);
    if (done) closed(signal.reason);
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
