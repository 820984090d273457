// The chat. The tab keeps it, so it survives a reload and no more.

import { attach, picture, takeAttached } from "./attachments.js";
import { $, copyButton, count, element, explain, listed, post, rate, stored } from "./common.js";
import { MarkdownView } from "./markdown.js";

const storage = stored("headrace.chat.1"); // the number is the version of its format
const turns = [];
let running = null; // the AbortController of the reply that is streaming

/** A message and the reply to it. */
class Turn {
  #answer = new MarkdownView();
  #thoughts = new MarkdownView();
  #thoughtsShown = 0;
  #summary = element("summary", {}, "Reasoning");
  #fold = element("details", { className: "reasoning", hidden: true }, this.#summary, this.#thoughts.node);
  #note = element("p", { className: "note" });

  constructor({ question, images = [], reasoning = "", content = "", note = "", failed = false }) {
    Object.assign(this, { question, images, reasoning: "", content: "" });
    const button = (name, onclick) => element("button", { type: "button", className: "quiet last", onclick }, name);
    const actions = [copyButton("Copy the reply", () => this.content), button("Retry", retry), button("Edit", edit)];
    this.node = element(
      "article",
      {},
      element("div", { className: "images" }, ...images.map(picture)),
      element("p", { className: "user plain" }, ...[question].filter(Boolean)),
      this.#fold,
      element("div", { className: "answer" }, this.#answer.node),
      element("footer", {}, this.#note, element("div", { className: "actions" }, ...actions)),
    );
    this.#fold.ontoggle = () => this.#showReasoning();
    this.add({ reasoning_content: reasoning, content });
    this.setNote(note, failed);
  }

  get asked() {
    const parts = this.images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role: "user", content: parts.length ? [...parts, { type: "text", text: this.question }] : this.question };
  }

  /** What the model is sent of it. A message that got no reply is left out. */
  get messages() {
    const reply = { role: "assistant", content: this.content, reasoning_content: this.reasoning };
    return this.content || this.reasoning ? [this.asked, reply] : [];
  }

  add({ reasoning_content, content }) {
    this.reasoning += reasoning_content ?? "";
    this.content += content ?? "";
    this.#answer.append(content ?? "");
    this.#fold.hidden = !this.reasoning;
    this.node.classList.toggle("unanswered", !this.content);
    this.#showReasoning();
  }

  setNote(note, failed = false) {
    Object.assign(this, { note, failed });
    this.#note.textContent = note;
    this.#note.classList.toggle("error", failed);
  }

  /** Reasoning is rendered only while it is unfolded. */
  #showReasoning() {
    if (!this.#fold.open) return;
    this.#thoughts.append(this.reasoning.slice(this.#thoughtsShown));
    this.#thoughtsShown = this.reasoning.length;
  }

  toJSON() {
    const { question, images, reasoning, content, note, failed } = this;
    return { question, images, reasoning, content, note: this.node.ariaBusy === "true" ? "Stopped" : note, failed };
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const frames = (rest + chunk.value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (!frame.startsWith("data: ")) continue; // a comment, sent while a model loads
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The reply was cut off");
}

function speeds({ cache_n, prompt_n, prompt_ms, predicted_n, predicted_ms }) {
  const tokens = (name, number, speed) => number > 0 && `${name} ${count(number)}${speed && ` at ${speed}`}`;
  return listed(
    tokens("Reused", cache_n, ""),
    tokens("Prefilled", prompt_n, rate(prompt_n, prompt_ms)),
    tokens("Generated", predicted_n, rate(predicted_n - 1, predicted_ms)),
  );
}

async function stream(turn, messages, signal) {
  const model = $("models").value || undefined; // only a server of several models lists any
  const body = { model, messages, stream: true, return_progress: true, timings_per_token: true };
  let limited = false;
  turn.setNote("Waiting");
  for await (const { choices, prompt_progress: progress, timings } of events(await post("v1/chat/completions", body, signal))) {
    turn.add(choices[0]?.delta ?? {});
    limited ||= choices[0]?.finish_reason === "length";
    if (progress) turn.setNote(`Prefilled ${count(progress.processed)} of ${count(progress.total)} tokens`);
    else if (timings) turn.setNote(listed(model, speeds(timings), limited && "Cut off by the context or the token limit"));
  }
}

async function send({ question, images }) {
  const turn = addTurn({ question, images });
  const messages = [...turns.flatMap(({ messages }) => messages), turn.asked];
  const { signal } = (running = new AbortController());
  const showBusy = (busy) => {
    turn.node.ariaBusy = busy;
    $("send").textContent = busy ? "Stop" : "Send";
  };
  following = true;
  showBusy(true);
  try {
    await stream(turn, messages, signal);
  } catch (error) {
    const reason = signal.aborted ? "Stopped" : explain(error);
    turn.setNote(listed(reason, !turn.messages.length && "This message is left out of the chat"), !signal.aborted);
  }
  running = null;
  showBusy(false);
}

function addTurn(fields) {
  const turn = new Turn(fields);
  turns.push(turn);
  $("turns").append(turn.node);
  return turn;
}

/** Removes the last turn, and returns it. */
function takeBack() {
  const turn = turns.pop();
  turn.node.remove();
  focusText();
  return turn;
}

function retry() {
  send(takeBack());
}

function edit() {
  const { question, images } = takeBack();
  attach(...images);
  $("text").value = [question, $("text").value].filter(Boolean).join("\n\n");
}

// On a touch screen, focus would raise the keyboard, and Enter is the only way to start a line.
const touch = matchMedia("(pointer: coarse)");
const focusText = () => touch.matches || $("text").focus();

$("form").onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const images = takeAttached();
  if (!$("text").value.trim() && !images.length) return;
  send({ question: $("text").value, images });
  $("form").reset();
  focusText();
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch.matches) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};

addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());

$("clear").onclick = () => {
  running?.abort();
  turns.length = 0;
  $("turns").replaceChildren();
  focusText();
};

// The view follows a growing reply, until the reader scrolls up or unfolds something.
let following = true, scrolled = 0;
$("chat").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= scrolled);
  scrolled = scrollTop;
};
$("chat").onclick = ({ target }) => void (following &&= !target.matches("summary"));
new ResizeObserver(() => following && $("chat").scrollTo(0, $("chat").scrollHeight)).observe($("turns"));

/** A browser keeps only a few megabytes. The text matters most. */
function save() {
  const withoutImages = (turn) => (turn.images.length ? { ...turn.toJSON(), images: [], note: "Its images were too large to keep" } : turn);
  if (storage.save(turns) === null) storage.save(turns.map(withoutImages));
}

addEventListener("visibilitychange", save); // a phone may discard a hidden tab unannounced
storage.load()?.forEach(addTurn);
