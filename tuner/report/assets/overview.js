// The first page: one device's workloads, in figures, charts and a table.
"use strict";

const ATTENTION = {
  stale: ["Stale records", "Their kernels have changed, so they are not served.", "tuner revalidate"],
  withdrawn: ["Withdrawn schedules", "They failed a later check, so they are no longer served.", ""],
  provisional: [
    "Provisional records",
    "Their races were disturbed or cut short. The next job on them races again.",
    "",
  ],
  aged: ["Aged records", "They were timed with other tools than this machine's. That alone takes none out of service.", "tuner revalidate"],
  missed: ["Misses", "Compiled graphs asked for these, and found no usable record.", "tuner tune --misses"],
  failed: ["Failed workloads", "Open one for its logs.", ""],
  unfinished: ["Unfinished searches", "Repeating the command resumes them.", ""],
  vetoed: ["Vetoed records", "They win alone, but slow a compiled graph, which therefore does not use them.", ""],
  pinned: ["Pinned schedules", "They are served whatever a race says, until tuner forget undoes them.", ""],
  forgotten: ["Forgotten records", "They were undone with tuner forget, so they are not served.", ""],
  noted: ["Records with notes", "What to know about how they were checked or timed.", ""],
};

function marksOf(search) {
  const { record } = search;
  const others = { missed: search.missed_calls, vetoed: search.vetoes, noted: record?.notes.length };
  return distinct([search.outcome, ...(record?.marks ?? []), ...Object.keys(others).filter((mark) => others[mark])]);
}

// Each word must occur, in the workload or in the short name that charts print, where x stands for ×. A word that
// names a field, an operator before a colon, or several sizes, must match whole: k=64 does not find k=640, nor 8x64
// 128x640. As in `tuner show`, a field may be at its default, and bf16 finds bfloat16.
function matchesText(search, wanted) {
  const normal = (text) => text.toLowerCase().replaceAll("×", "x");
  const text = normal([search.workload, search.name, search.record?.label, search.record?.winner].join(" "));
  const parts = `${text} ${search.fields}`.split(/[\s,]+|(?<=:)/);
  const occurs = (word) => {
    if (/^\d+(x\d+)+$/.test(word)) return parts.some((part) => `x${part}x`.includes(`x${word}x`));
    const [field, value] = word.split("=");
    if (value) return parts.includes(word) || parts.includes(`${field}=${contents.synonyms[value]}`);
    return word.endsWith(":") ? parts.includes(word) : text.includes(word);
  };
  return normal(wanted)
    .split(/[\s,]+|(?<=:)/)
    .every(occurs);
}

function passesFilters(search, { device, operator, outcome }, text) {
  return (
    [device, ""].includes(search.device) &&
    ["", operatorOf(search)].includes(operator) &&
    ["", ...marksOf(search)].includes(outcome) &&
    matchesText(search, text)
  );
}

function trialsFigure(searches) {
  const statuses = searches.flatMap((search) => search.trials.status);
  const failed = statuses.filter((status) => contents.statuses[status] !== "ok").length;
  const total = sum(searches.map(trialCount));
  const absent = total - statuses.length;
  const remarks = [
    statuses.length > 0 && `${failed ? formatCount(failed) : "none"} failed`,
    absent > 0 && `${formatCount(absent)} are counted in the records, but not stored here`,
  ];
  return figure("Trials", formatCount(total), remarks.filter(Boolean).join("; "));
}

function headlineFigures(searches, served) {
  const records = served.map((search) => search.record);
  const before = sum(records.map((record) => record.baseline_us * record.count));
  const saved = sum(records.map(savedUs));
  const speedups = records.map((record) => record.speedup);
  const stale = searches.filter((search) => search.outcome === "stale").length;
  const unrecorded = searches.length - served.length - stale;
  const wins = `${formatCount(records.filter((record) => record.won).length)} of ${formatCount(searches.length)}`;
  const remarks = [
    "workloads beat the baseline",
    stale > 0 && `${formatCount(stale)} stale, not counted`,
    unrecorded > 0 && `${formatCount(unrecorded)} with no record`,
  ];
  return element(
    "div.figures",
    figure("Winners in use", wins, remarks.filter(Boolean).join("; ")),
    records.length > 0 && [
      figure(
        "Speed-up",
        formatRatio(geometricMean(speedups)),
        `geometric mean; best ${formatRatio(Math.max(...speedups))}`,
      ),
      figure(
        "Time saved",
        formatTime(saved),
        `${formatShare(saved / before)} of ${formatTime(before)}, weighted by count`,
      ),
    ],
    trialsFigure(searches),
  );
}

function attentionCards(searches) {
  const cards = Object.entries(ATTENTION).flatMap(([mark, [title, caption, command]]) => {
    const marked = searches.filter((search) => marksOf(search).includes(mark));
    const columns = [{ name: "Workload", value: (search) => search.workload, cell: workloadLink }];
    if (mark === "missed") columns.push({ name: "Calls", value: (search) => search.missed_calls, format: formatCount });
    if (mark === "failed") columns.push({ name: "Cause", value: (search) => search.headline });
    if (mark === "noted") columns.push({ name: "Notes", value: (search) => search.record.notes.join("; ") });
    const list = table(mark, columns, marked, { order: "-Calls", shown: 5 });
    return marked.length ? [card(`${title} (${formatCount(marked.length)})`, caption, list, commandLine(command))] : [];
  });
  return cards.length > 0 && element("div.pair", cards);
}

function workloadsCard(searches) {
  const ofRecord = (read) => (search) => search.record && read(search.record);
  const named = (search) => [workloadLink(search), element("div.phone", badges(marksOf(search)))];
  const columns = [
    { name: "Workload", value: (search) => search.workload, cell: named },
    { name: "Outcome", value: (search) => search.outcome, cell: (search) => badges(marksOf(search)), kind: "optional" },
    { name: "Winner", value: ofRecord((record) => record.winner), kind: "optional" },
    { name: "Speed-up", value: ofRecord((record) => record.speedup), format: formatRatio },
    { name: "Time", value: ofRecord((record) => record.time_us), format: formatTime, kind: "optional" },
    { name: "Baseline", value: ofRecord((record) => record.baseline_us), format: formatTime, kind: "optional" },
    { name: "Count", value: ofRecord((record) => record.count), format: formatCount, kind: "optional" },
    {
      name: "Saved",
      value: (search) => (isServed(search) ? savedUs(search.record) : null),
      format: formatTime,
      kind: "optional",
    },
    { name: "Rate", value: ofRecord((record) => tflopsOf(record) || null), format: formatFlops, kind: "optional" },
    { name: "Of limit", value: ofRecord(limitShare), format: formatShare, kind: "optional" },
    { name: "Trials", value: trialCount, format: formatCount, kind: "optional" },
  ];
  const list = table("workloads", columns, searches, { order: "-Saved", shown: 10 });
  return Object.assign(card("Workloads", "Click a heading to sort, and a workload for its search.", list), {
    id: "workloads",
  });
}

function overviewBody(choices) {
  const text = stateOf("filter") ?? "";
  const searches = contents.searches.filter((search) => passesFilters(search, choices, text));
  if (searches.length === 0) return element("div.card", nothing("No workload on this device passes these filters."));
  const served = searches.filter(isServed);
  const recorded = searches.filter((search) => search.record);
  return [
    headlineFigures(searches, served),
    workloadsCard(searches),
    recorded.length > 0 && element("div.pair", speedupCard(recorded), served.length > 0 && timeCard(served)),
    served.length > 0 && rooflineCard(served),
    attentionCards(searches),
  ];
}

function overviewPage() {
  if (contents.searches.length === 0) {
    return card(
      "Nothing is tuned yet",
      `${contents.database} holds no trials and no records.`,
      element("p", "Tune a workload, then write this report again. If you expected results, check --db and TUNER_DB."),
      commandLine("tuner ops\ntuner tune WORKLOAD\ntuner report"),
    );
  }
  const devices = deviceKeys();
  const operators = distinct(contents.searches.map(operatorOf)).sort(compare);
  const outcomes = distinct(contents.searches.flatMap(marksOf)).sort(compare);
  const choices = {
    device: choiceOf("device", devices) ?? "",
    operator: choiceOf("operator", operators, ""),
    outcome: choiceOf("outcome", outcomes, ""),
  };
  setState({ device: choices.device }); // the default changes as the database grows
  const body = element("div.stack", overviewBody(choices));
  const words = Object.assign(element("input"), {
    type: "search",
    autocomplete: "off",
    value: stateOf("filter") ?? "",
    placeholder: "Sizes, fields, label or template",
  });
  words.addEventListener("input", () => {
    setState({ filter: words.value });
    fill(body, overviewBody(choices));
  });
  const controls = element(
    "div.controls",
    devices.length > 0 && dropdown("Device", devices, choices.device),
    dropdown("Operator", [["", "all"], ...operators], choices.operator),
    dropdown("Outcome", [["", "all"], ...outcomes], choices.outcome),
    element("label", "Filter", words),
  );
  return [controls, body];
}
