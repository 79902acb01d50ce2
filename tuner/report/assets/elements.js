// The parts that pages are made of. Strings only ever become text nodes, so no label or log is read as markup.
"use strict";

const TONES = {
  good: ["won", "winner", "ok", "finished", "hit", "borrowed", "record"],
  warn: [
    "forgotten",
    "out of date",
    "missed",
    "miss",
    "aged",
    "stale",
    "vetoed",
    "provisional",
    "disturbed",
    "unfinished",
    "interrupted",
    "running or killed",
  ],
  bad: ["failed", "withdrawn", ...contents.statuses.filter((status) => status !== "ok")],
  chosen: ["pinned"],
};
const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";

// `kind` is a tag and its classes, such as "p.faint". Children that are null or false are left out.
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const link = (href, ...children) => Object.assign(element("a", children), { href });
const badge = (word) => element(`span.badge.${toneOf(word)}`, word);
const badges = (words) => words.map((word) => [badge(word), " "]);
const nothing = (text) => element("p.nothing", text);
// A command wraps between words or fields, and not at the hyphens of an option.
const commandWord = (word) => (word.startsWith("-") ? element("span.option", word) : breakable(word));
const commandLine = (text) => (text ? element("pre.command", text.split(/(\s+)/).map(commandWord)) : null);
const chips = (values) =>
  element(
    "div.chips",
    Object.entries(values).map((pair) => element("code", pair.join("="))),
  );
const card = (title, caption, ...children) =>
  element("section.card", element("h2", title), element("p.faint", caption), children);
const figure = (name, value, remark) =>
  element("div.card.figure", element("span.faint", name), element("strong", value), element("span.faint", remark));
const logDetails = (summary, log) => element("details", element("summary", summary), element("pre", log || "No log."));
const breakable = (workload) => workload.split(/(?<=[:,×])/).map((part) => [part, element("wbr")]);

// A phone shows the short name. A workload that has no page, and so no device here, is plain text.
function workloadLink(search) {
  const label = search.record?.label;
  const names = [
    element("span.mono.optional", breakable(search.workload)),
    element("span.phone", breakable(`${search.name} ${search.dtype}`.trim())),
  ];
  return [search.device === null ? names : link(addressOf(search), names), label ? element("div.faint", label) : null];
}

// The address holds the choice under the name in lower case. Each option is a text, or a value and its text.
// A new choice clears the keys that are `dependent` on it.
function dropdown(name, options, chosen, dependent = []) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const select = element(
    "select",
    pairs.map(([value, text]) => new Option(text, value, false, value === chosen)),
  );
  select.autocomplete = "off"; // or after Back the browser would set the control, and not the figures under it
  select.setAttribute("aria-label", name);
  const cleared = Object.fromEntries(dependent.map((key) => [key, ""]));
  select.addEventListener("change", () => changeView({ [name.toLowerCase()]: select.value, ...cleared }));
  return element("label", name, select);
}

// Replaces what a node holds, and draws the charts among the new children, now that they have a width.
function fill(node, ...children) {
  node.querySelectorAll(".js-plotly-plot").forEach(Plotly.purge);
  node.replaceChildren(...element("div", children).childNodes);
  if (node.isConnected) node.querySelectorAll(".chart").forEach((holder) => holder.draw());
  return node;
}
