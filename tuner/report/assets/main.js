// Draws the page that the address names.
"use strict";

// Each page has the tab that it belongs under.
const PAGES = new Map([
  ["", [overviewPage, "overview"]],
  ["workload", [workloadPage, "overview"]],
  ["models", [modelsPage, "models"]],
  ["model", [modelPage, "models"]],
  ["runs", [runsPage, "runs"]],
  ["compare", [comparePage, "compare"]],
]);
const main = document.querySelector("main");
const tabs = [...document.querySelectorAll("nav a[data-tab]")];

function noticePage(error) {
  const notice = card(
    "This link leads to no page of the report",
    "It may have been cut short, or made from a report of another database.",
    element("p", error.message),
    [...error.links, link("#/", "Go to the overview")].map((each) => element("p", each)),
  );
  notice.setAttribute("role", "alert");
  return notice;
}

function addressedPage() {
  const [name = "", ...parts] = pathParts();
  const [emptyKey] = [...currentAddress().state].find(([, value]) => !value) ?? [];
  if (emptyKey) throw new UnknownAddress(`It gives no value for “${emptyKey}”.`);
  if (!PAGES.has(name)) throw new UnknownAddress(`The report has no page “${name}”.`);
  const [page, tab] = PAGES.get(name);
  tabs.forEach((each) => each.setAttribute("aria-current", each.dataset.tab === tab));
  return page(...parts);
}

function showPage() {
  try {
    fill(main, addressedPage());
  } catch (error) {
    if (!(error instanceof UnknownAddress)) throw error;
    fill(main, noticePage(error));
  }
}

// Draws the page again with part of its state changed, and keeps the reader's place and the focused control.
function changeView(changes) {
  const [top, control] = [scrollY, document.activeElement.getAttribute("aria-label")];
  setState(changes);
  showPage();
  scrollTo(0, top);
  main.querySelector(`select[aria-label="${control}"]`)?.focus({ preventScroll: true });
}

// The browser restores the reader's place just after popstate, so the page must be drawn by then.
function enterPage() {
  const isNew = !history.state;
  history.replaceState({ visited: true }, "");
  showPage();
  if (isNew) scrollTo(0, 0);
}

// A tab leads back to its page as the reader left it.
function rememberTab() {
  const tab = tabs.find((each) => each.hash.split("?")[0] === currentAddress().path);
  if (tab && !main.querySelector("[role=alert]")) tab.href = location.hash;
}

let drawnWidth = main.clientWidth;
function redrawCharts() {
  drawnWidth = main.clientWidth;
  for (const holder of main.querySelectorAll(".chart")) {
    Plotly.purge(holder);
    holder.draw();
  }
}

addEventListener("popstate", enterPage);
addEventListener("click", rememberTab, { capture: true });
new ResizeObserver(() => main.clientWidth !== drawnWidth && requestAnimationFrame(redrawCharts)).observe(main);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);
enterPage();
