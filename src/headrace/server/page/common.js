// What the chat and the status view share. Paths are relative, so that the page works behind a proxy.

export const $ = (id) => document.getElementById(id);
export const sleep = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** Strings among the children become text nodes, never markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Fetches, and throws the server's own message for a refusal. */
export async function call(path, options) {
  const response = await fetch(new URL(path, location.href), options); // which has no name and password in it
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const post = (path, body, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });
export const explain = (error) => (error instanceof TypeError ? "The server does not answer" : error.message);

/** A value that the tab keeps across reloads, unless storage is blocked or full. */
export function stored(key) {
  const attempt = (action) => {
    try {
      return action();
    } catch {
      return null;
    }
  };
  return {
    load: () => attempt(() => JSON.parse(sessionStorage.getItem(key))),
    save: (value) => attempt(() => sessionStorage.setItem(key, JSON.stringify(value))),
  };
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const rounded = (number) => (number >= 100 ? count(number) : String(+number.toPrecision(3)));
export const rate = (tokens, ms) => (tokens > 0 && ms > 0 ? `${rounded((1000 * tokens) / ms)}\u00a0t/s` : "");
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${rounded(ms / 1000)} s`);
export const percent = (part, whole) => (whole > 0 ? `${count((100 * part) / whole)}%` : "");
export const listed = (...parts) => parts.filter(Boolean).join(" · ");

export function size(bytes) {
  const power = Math.floor(Math.log2(bytes || 1) / 10);
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Browsers give no clipboard to a page that came by plain HTTP from another machine. */
export function copyButton(ariaLabel, text) {
  const button = element("button", { type: "button", className: "quiet copy", ariaLabel }, "Copy");
  button.hidden = !navigator.clipboard;
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Not copied");
    await sleep(1500);
    button.textContent = "Copy";
  };
  return button;
}
