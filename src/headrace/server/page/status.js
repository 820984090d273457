// The status view: where the weights are, what each slot is doing, and how recent requests went.

import { $, call, count, duration, element, listed, percent, rate, size } from "./common.js";

const TIERS = ["card", "ram", "disk"]; // the metrics' labels; the first is the GPU
const KINDS = { experts: "Experts", dense: "Other weights", kv: "KV cache" };
const OUTCOMES = { cancelled: "stopped", error: "failed", context: "context full" }; // the others are ordinary

/** Refreshes the view. `query` names the model, if the server has several. */
export async function showStatus(props, query) {
  const [slots, text, requests] = await Promise.all([read("slots", query), read("metrics", query), read("requests", query)]);
  const samples = new Map(text?.split("\n").map((line) => line.split(" ")));
  const metric = (name) => Number(samples.get(name));
  const off = (flag) => [element("p", { className: "faint" }, `Turned off by ${flag}`)];
  show("slots", slots ? slotsView(JSON.parse(slots), metric("llamacpp:requests_deferred")) : off("--no-slots"));
  show("requests", requests ? requestsView(JSON.parse(requests)) : off("--no-metrics"));
  for (const [id, view] of Object.entries({ weights: weightsView, cache: cacheView, totals: totalsView })) {
    show(id, text ? view(metric, props.device === "CPU" ? null : props.device) : off("--no-metrics"));
  }
}

export function clearStatus() {
  for (const part of $("status").querySelectorAll("section > div")) part.replaceChildren();
}

/** Returns a route's text, or null if a flag turned the route off. */
async function read(path, query) {
  try {
    return await (await call(path + query)).text();
  } catch (error) {
    if (error.status === 501) return null;
    throw error;
  }
}

/** Leaves what has not changed alone, so that it can be selected and copied. */
function show(id, children) {
  const next = element("div", { id }, ...children);
  if (!next.isEqualNode($(id))) $(id).replaceChildren(...next.childNodes);
}

/** A line of text over a bar. `parts` maps each segment's class to its share of `whole`. */
function gauge(name, text, parts, whole) {
  const segment = ([className, part]) => element("div", { className, style: `width: ${(100 * part) / (whole || 1)}%` });
  const line = element("p", {}, element("span", {}, name), element("span", {}, text));
  return element("div", { className: "gauge" }, line, element("div", { className: "bar" }, ...Object.entries(parts).filter(([, part]) => part).map(segment)));
}

/** A cell is a string, or a pair of which the second is printed small. */
function table(headings, rows) {
  const cell = (tag, content) => {
    const [main, detail] = [content].flat();
    return element(tag, {}, main, detail ? element("small", {}, detail) : "");
  };
  const head = element("tr", {}, ...headings.map((heading) => cell("th", heading)));
  const row = (cells) => element("tr", {}, ...cells.map((content, index) => cell(index ? "td" : "th", content)));
  return element("table", {}, headings.length ? element("thead", {}, head) : "", element("tbody", {}, ...rows.map(row)));
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** A metric on the GPU, in RAM and on disk. With no GPU, the first tier is RAM too. */
function byTier(metric, name, gpu) {
  const [device, ram, disk] = TIERS.map((tier) => metric(`headrace:${name}{tier="${tier}"}`));
  return gpu ? { GPU: device, RAM: ram, Disk: disk } : { RAM: device + ram, Disk: disk };
}

function weightsView(metric, gpu) {
  const experts = byTier(metric, "expert_tier_bytes", gpu), dense = byTier(metric, "dense_tier_bytes", gpu);
  const tiers = Object.keys(experts).map((tier, index) => {
    const parts = { experts: experts[tier], dense: dense[tier], kv: index ? 0 : metric("headrace:kv_cache_bytes") };
    return { tier, parts, total: sum(Object.values(parts)) };
  });
  const largest = Math.max(...tiers.map(({ total }) => total));
  const row = ({ tier, parts, total }) => {
    const name = { GPU: gpu?.replace("NVIDIA ", ""), RAM: gpu ? "RAM" : "RAM (no GPU)" }[tier] ?? tier;
    const text = total > parts.experts ? `${size(total)} (experts ${size(parts.experts)})` : size(total);
    return gauge(name, text, parts, largest);
  };
  const legend = Object.entries(KINDS).map(([className, name]) => element("span", { className }, name));
  return [...tiers.map(row), element("p", { className: "legend" }, ...legend)];
}

function slotsView(slots, waiting) {
  return [...slots.map(slotView), waiting ? element("p", {}, `${count(waiting)} waiting`) : ""];
}

/** The bar shows a prefill's progress, and then how much of the context is used. */
function slotView(slot) {
  const name = `Slot ${slot.id}`;
  if (!slot.is_processing) return gauge(name, "Idle", {}, 1);
  const generated = slot.next_token[0].n_decoded, prompt = slot.n_prompt_tokens;
  if (generated) {
    const text = listed(`Generated ${count(generated)}`, rate(generated - 1, slot.predicted_ms), `${percent(prompt + generated, slot.n_ctx)} of the context`);
    return gauge(name, text, { kv: prompt + generated }, slot.n_ctx);
  }
  const done = slot.n_prompt_tokens_processed, total = prompt - slot.n_prompt_tokens_cache;
  const text = listed(`Prefilled ${count(done)} of ${count(total)}`, rate(done, slot.prompt_ms), slot.cancelled && "stopped, now only caching");
  return gauge(name, text, { done }, total);
}

function requestsView(requests) {
  if (!requests.length) return [element("p", { className: "faint" }, "None yet")];
  const row = ({ started, route, outcome, timings, first_token_seconds, decode_rate, diverged_at }) => [
    [listed(new Date(1000 * started).toLocaleTimeString([], { hourCycle: "h23" }), OUTCOMES[outcome]), route.replace("/v1", "")],
    [count(timings.cached), Number.isInteger(diverged_at) && `differs at ${count(diverged_at)}`],
    [count(timings.prefilled), rate(timings.prefilled, 1000 * timings.prefill_seconds)],
    first_token_seconds === null ? "–" : duration(1000 * first_token_seconds),
    [count(timings.generated), rate(decode_rate, 1000)],
  ];
  return [table(["Started", "Reused", "Prefilled", "First token", "Generated"], requests.map(row))];
}

function cacheView(metric, gpu) {
  const [conversations, tokens, bytes] = ["conversations", "conversation_tokens", "conversation_bytes"].map((name) => byTier(metric, name, gpu));
  const row = (tier) => [tier, count(conversations[tier]), count(tokens[tier]), size(bytes[tier])];
  return [table(["", "Conversations", "Tokens", "Size"], Object.keys(tokens).map(row))];
}

function totalsView(metric, gpu) {
  const total = (name) => metric(`llamacpp:${name}_total`);
  const tokens = (name, seconds) => listed(count(total(name)), rate(total(name), 1000 * total(seconds)));
  const uses = ["cached", "fetched", "on_cpu"].map((outcome) => metric(`headrace:expert_uses_total{outcome="${outcome}"}`));
  const rows = [
    ["Tokens reused", count(total("prompt_tokens_cached"))],
    ["Tokens prefilled", tokens("prompt_tokens", "prompt_seconds")],
    ["Tokens generated", tokens("tokens_predicted", "tokens_predicted_seconds")],
    ["Draft tokens accepted", percent(total("spec_decode_num_accepted_tokens"), total("spec_decode_num_draft_tokens"))],
    ["Expert cache hit rate", gpu && percent(uses[0], sum(uses))],
    ["Experts sent to the GPU", gpu && size(metric("headrace:expert_bytes_total"))],
    ["Read from disk", size(metric("headrace:disk_bytes_total"))],
  ];
  return [table([], rows.filter(([, value]) => value))];
}
