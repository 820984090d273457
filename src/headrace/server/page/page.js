// Starts the chat, and keeps the list of models and the status view up to date.

import "./chat.js";
import { $, call, count, element, explain, listed, sleep, stored } from "./common.js";
import { clearStatus, showStatus } from "./status.js";

const POLL_MS = 1000;
const LOADING = "Loading model"; // the server's words too
const choice = stored("headrace.model.1");

/** Fills the list of a server with several models, and returns the chosen one. */
function listModels(models) {
  const list = $("models"), ids = models.map(({ id }) => id);
  if (JSON.stringify(ids) !== JSON.stringify([...list.options].map(({ value }) => value))) {
    const loaded = models.find(({ status }) => status.value === "loaded");
    const chosen = [list.value, choice.load(), loaded?.id].find((id) => ids.includes(id));
    list.replaceChildren(...ids.map((id) => element("option", { value: id, selected: id === chosen }, id)));
  }
  list.hidden = !models.length;
  return models[list.selectedIndex];
}

function say(text, failed = false) {
  if ($("model").textContent !== text) $("model").textContent = text; // a screen reader reads each change
  $("model").classList.toggle("error", failed);
}

async function refresh() {
  const { data } = await (await call("v1/models")).json();
  const chosen = listModels(data.filter(({ status }) => status)); // the only model of a server has no status
  if (chosen && chosen.status.value !== "loaded") {
    const { value, failed, error } = chosen.status;
    if (value === "loading") say(LOADING);
    else if (failed) say(`Failed: ${error}`, true);
    else say("Not loaded. A message loads it.");
    return clearStatus();
  }
  const query = chosen ? `?${new URLSearchParams({ model: chosen.id, autoload: false })}` : ""; // looking loads nothing
  await call(`health${query}`);
  const props = await (await call(`props${query}`)).json();
  $("attach").hidden = !props.modalities?.vision;
  if (props.default_image_settings) {
    say("This model makes pictures, and cannot chat");
    return clearStatus();
  }
  if ($("status").offsetParent) await showStatus(props, query);
  say(listed(!chosen && props.model_alias, `${count(props.default_generation_settings.n_ctx)} tokens of context`));
}

let wake; // ends the pause between two refreshes

$("models").onchange = () => {
  choice.save($("models").value);
  wake?.();
};

$("view").onclick = () => {
  $("view").ariaPressed = $("view").ariaPressed === "false";
  wake?.();
};

for (;;) {
  const woken = new Promise((resume) => (wake = resume));
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.message !== "model is not loaded") say(explain(error), error.message !== LOADING); // else just unloaded
    clearStatus();
  }
  await Promise.race([woken, sleep(POLL_MS)]);
}
