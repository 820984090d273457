// All that comes from the server enters the page as text nodes. Paths are relative, so that it works behind a proxy.

const POLL_MS = 500;
const TIERS = ["card", "ram", "disk"]; // the metrics' labels; the first is the GPU

const $ = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const rate = (tokens, seconds) => (seconds > 0 ? `${(+(tokens / seconds).toPrecision(3)).toLocaleString("en")} t/s` : "–");

function size(bytes) {
  const power = Math.floor(Math.log2(bytes || 1) / 10);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function call(path, options) {
  const response = await fetch(path, options);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The chat

let messages = [];
let running = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const frames = (rest + chunk.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) if (frame !== "data: [DONE]") yield JSON.parse(frame.slice("data: ".length));
  }
}

function show(event, { reasoning, answer, note }) {
  if (event.error) throw new Error(event.error.message);
  const { delta = {}, finish_reason } = event.choices[0] ?? {};
  const { prompt_progress: progress, timings } = event;
  if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
  if (delta.content) answer.append(delta.content);
  if (progress) note.textContent = `Prefilled ${count(progress.processed)} of ${count(progress.total)} tokens`;
  if (timings) {
    note.textContent =
      `Reused ${count(timings.cache_n)} tokens, prefilled ${count(timings.prompt_n)} at ${rate(timings.prompt_per_second, 1)}, ` +
      `generated ${count(timings.predicted_n)} at ${rate(timings.predicted_per_second, 1)}` +
      (finish_reason === "length" ? ". The context is full." : "");
  }
}

async function send(content) {
  const chat = $("chat"), earlier = messages, question = { role: "user", content };
  const [reasoning, answer, note] = ["reasoning", "answer", "note"].map((className) => element("div", { className }));
  chat.append(element("article", { className: "user" }, content), element("article", {}, reasoning, answer, note));
  note.textContent = "Waiting";
  note.scrollIntoView();
  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    const body = JSON.stringify({ messages: [...earlier, question], stream: true, return_progress: true });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      const following = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
      show(event, { reasoning, answer, note });
      if (following) chat.scrollTop = chat.scrollHeight;
    }
  } catch (error) {
    note.textContent = running.signal.aborted ? "Stopped" : error.message;
    note.classList.toggle("error", !running.signal.aborted);
  }
  const reply = { role: "assistant", content: answer.textContent, reasoning_content: reasoning.textContent };
  if (reply.content || reply.reasoning_content) earlier.push(question, reply);
  else if (earlier === messages) $("text").value ||= content; // it never became part of the chat
  running = null;
  $("send").textContent = "Send";
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  const content = $("text").value;
  if (running) return running.abort();
  $("text").value = "";
  if (content.trim()) send(content);
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};

$("clear").onclick = () => {
  running?.abort();
  messages = [];
  $("chat").replaceChildren();
};

// The dashboard

function slotView(slot) {
  const line = (text, ...more) => element("div", {}, `${slot.id}: ${text}`, ...more);
  if (!slot.is_processing) return line("idle");
  const generated = slot.next_token[0].n_decoded;
  if (generated) return line(`generated ${count(generated)} tokens, ${rate(generated - 1, slot.predicted_ms / 1000)}`);
  const value = slot.n_prompt_tokens_processed, max = slot.n_prompt_tokens - slot.n_prompt_tokens_cache;
  const text = `prefilled ${count(value)} of ${count(max)} new tokens, ${rate(value, slot.prompt_ms / 1000)}`;
  return line(text, element("progress", { max, value }));
}

function fill(id, rows) {
  const row = ([name, cells]) => element("tr", {}, element("th", {}, name), ...cells.map((cell) => element("td", {}, cell)));
  $(id).replaceChildren(...Object.entries(rows).map(row));
}

async function refresh() {
  const [slots, text] = await Promise.all([call("slots").then((r) => r.json()), call("metrics").then((r) => r.text())]);
  const samples = new Map(text.split("\n").map((line) => line.split(" ")));
  const metric = (name) => Number(samples.get(name));
  const tiers = (name, format) => TIERS.map((tier) => format(metric(`headrace:${name}{tier="${tier}"}`)));
  const speed = (tokens, seconds) => [count(metric(tokens)), rate(metric(tokens), metric(seconds))];

  $("slots").replaceChildren(...slots.map(slotView));
  $("waiting").textContent = `${count(metric("llamacpp:requests_deferred"))} waiting`;
  fill("memory", {
    Experts: tiers("expert_tier_bytes", size),
    Conversations: tiers("conversations", count),
    "Cached tokens": tiers("conversation_tokens", count),
    "Cached state": tiers("conversation_bytes", size),
  });
  fill("totals", {
    "Tokens prefilled": speed("llamacpp:prompt_tokens_total", "llamacpp:prompt_seconds_total"),
    "Tokens generated": speed("llamacpp:tokens_predicted_total", "llamacpp:tokens_predicted_seconds_total"),
    "Tokens reused": [count(metric("headrace:cached_tokens_total")), ""],
    "Experts sent to the GPU": [size(metric("headrace:expert_bytes_total")), ""],
    "Read from disk": [size(metric("headrace:disk_bytes_total")), ""],
  });
}

for (let props = null; ; await new Promise((resume) => setTimeout(resume, POLL_MS))) {
  if (document.hidden) continue;
  try {
    props ??= await (await call("props")).json();
    await refresh();
    $("model").textContent = `${props.model_alias}, context ${count(props.default_generation_settings.n_ctx)}`;
  } catch (error) {
    props = null;
    $("model").textContent = error instanceof TypeError ? "The server does not answer" : error.message;
  }
}
