// A view's whole state is in its address, #/PAGE/PARTS?KEY=VALUE, so Back, a reload and a link show it again.
"use strict";

// A page throws this when its address names something that the report lacks. `links` lead to what may have been meant.
class UnknownAddress extends Error {
  constructor(message, links = []) {
    super(message);
    this.links = links;
  }
}

function currentAddress() {
  const [path, ...query] = location.hash.split("?");
  return { path: path || "#/", state: new URLSearchParams(query.join("?")) };
}

function pathParts() {
  try {
    return currentAddress().path.split("/").slice(1).map(decodeURIComponent);
  } catch {
    throw new UnknownAddress("Its last character is incomplete.");
  }
}

const stateOf = (key) => currentAddress().state.get(key);

// The value of a key that must be one of `options`. An empty value is never written, so it too is unknown.
function choiceOf(key, options, fallback = options[0]) {
  const value = stateOf(key);
  if (value !== null && !options.includes(value)) throw new UnknownAddress(`The report has no ${key} “${value}”.`);
  return value ?? fallback;
}

// The history entry is replaced, so that Back leaves the page rather than undoing each keystroke.
function setState(changes) {
  const { path, state } = currentAddress();
  for (const [key, value] of Object.entries(changes)) value ? state.set(key, value) : state.delete(key);
  history.replaceState(history.state, "", state.size ? `${path}?${state}` : path);
}

const addressOf = (search) => `#/workload/${encodeURIComponent(search.workload)}/${encodeURIComponent(search.device)}`;
const overviewAddress = (device) => (device ? `#/?${new URLSearchParams({ device })}` : "#/");
const modelAddress = (model) => `#/model/${encodeURIComponent(model.id)}`;
