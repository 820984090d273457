// Shows Markdown as it streams in. The server's /markdown makes the HTML, the only markup that enters the page.

import { copyButton, element, post, sleep } from "./common.js";

// Parsing shares Python's lock with the engine, so a longer block is sent less often.
const PAUSE_MS = 80;
const CHARACTERS_PER_MS = 20;

export class MarkdownView {
  #closed = element("div");
  #open = element("div");
  #text = ""; // the source of the open blocks
  #shown = 0; // how much of it they show
  #busy = false;
  #plain = false; // the server could not render it
  node = element("div", { className: "markdown" }, this.#closed, this.#open);

  append(text) {
    this.#text += text;
    if (!this.#busy) this.#catchUp();
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#shown < this.#text.length) {
      if (!this.#plain) await this.#render().catch(() => (this.#plain = true));
      if (this.#plain) {
        this.#open.replaceChildren(element("p", { className: "plain" }, this.#text));
        this.#shown = this.#text.length;
      }
      await sleep(PAUSE_MS + (this.#plain ? 0 : this.#text.length / CHARACTERS_PER_MS));
    }
    this.#busy = false;
  }

  async #render() {
    const text = this.#text;
    const { closed, open, open_text } = await (await post("markdown", { text })).json();
    this.#closed.append(nodes(closed));
    this.#open.replaceChildren(nodes(open));
    this.#text = open_text + this.#text.slice(text.length);
    this.#shown = open_text.length;
  }
}

function nodes(html) {
  const { content } = element("template", { innerHTML: html });
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noreferrer", title: link.href });
  }
  for (const code of content.querySelectorAll("pre > code")) {
    const block = code.parentNode, language = element("span", {}, code.className.replace("language-", ""));
    const frame = element("figure", {}, element("figcaption", {}, language, copyButton("Copy the code", () => code.textContent)));
    block.replaceWith(frame);
    frame.append(block);
  }
  return content;
}
