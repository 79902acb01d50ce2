// One workload's page: its record, and the search that led to it.
"use strict";

// What became of the record's schedule, as the trials are marked.
function roleOf(record) {
  if (record.withdrawn) return "withdrawn";
  if (record.pinned) return "pinned";
  return record.won ? "winner" : "best in the race";
}

function trialMarks({ role, outdated, disturbed }) {
  return [role, outdated && "earlier source", disturbed && "disturbed"].filter(Boolean);
}

function scheduleFigure(record) {
  if (record.withdrawn) return figure("Best schedule", "withdrawn", `${record.template}: ${record.withdrawn}`);
  const name = record.pinned ? "Pinned schedule" : record.won ? "Winner" : "Best schedule";
  return figure(name, formatTime(record.own_us), record.template);
}

function recordFigures(record) {
  const { limits } = record;
  const isOurs = record.won || record.pinned;
  const rates = `${formatFlops(tflopsOf(record))}, ${formatRate(record.bytes_moved / record.time_us / 1e3)} GB/s`;
  const evidence = isOurs ? `99% interval ${formatInterval(record)}` : "the baseline is kept";
  return element(
    "div.figures",
    scheduleFigure(record),
    figure("Baseline", formatTime(record.baseline_us), record.baseline),
    figure("Speed-up", formatRatio(record.speedup), evidence),
    limits &&
      figure(
        `Of the ${limits.bound} limit`,
        formatShare(limitShare(record)),
        isOurs ? rates : `${record.winner}: ${rates}`,
      ),
  );
}

function scheduleCard(record) {
  const isChained = record.finalists.some((entry) => entry.chained_us);
  const words = (entry) => scheduleWords(entry.schedule);
  const finalists = table(
    "finalists",
    [
      { name: "Finalist", value: (entry) => entry.template },
      { name: "Schedule", value: words, cell: (entry) => element("span.mono", words(entry)), kind: "optional" },
      { name: isChained ? "Alone" : "Time", value: (entry) => entry.time_us, format: formatTime },
      ...(isChained ? [{ name: "In a chain", value: (entry) => entry.chained_us, format: formatTime }] : []),
    ],
    record.finalists,
    { folds: true },
  );
  return card(
    `${record.schedule_title} of ${record.template}`,
    `Measured with ${record.toolchain}.`,
    chips(record.schedule),
    element("p", record.resources),
    element("p", record.limits?.sentence),
    (record.finalists.length > 1 || isChained) && [
      finalists,
      element("p.faint", "The finalists raced each other, and then the first raced the baseline."),
    ],
  );
}

function failuresCard(causes) {
  return card(
    "Failures by cause",
    "Open one for its first log. No failed trial has a time, so none can win.",
    causes.map(([status, count, summary, log]) =>
      logDetails(
        [badge(status), ` ${plural(count, "trial")} `, element("code", contents.logs[summary])],
        contents.logs[log],
      ),
    ),
  );
}

function trialsCaption(trials) {
  if (trials.every((trial) => trial.outdated)) {
    return "All are of earlier kernels, so they are not charted. The record was merged or copied here without its own.";
  }
  return trials.some((trial) => trial.role)
    ? "Trials are timed briefly, and the fastest then race. So the record's schedule (highlighted) may not be first."
    : "Click a heading to sort.";
}

function trialsCard(search, trials) {
  const status = (trial) => {
    const marks = badges([trial.status, ...trialMarks(trial)]);
    return trial.log ? logDetails(marks, trial.log) : marks;
  };
  const parameters = distinct([search.record ?? trials[0], ...trials].flatMap(({ schedule }) => Object.keys(schedule)));
  const columns = [
    { name: "#", value: (trial) => trial.number, format: String },
    { name: "Time", value: (trial) => trial.time_us, format: formatTime },
    { name: "Status", value: (trial) => trial.status, cell: status },
    { name: "Template", value: (trial) => trial.template },
    ...parameters.map((name) => ({ name, value: (trial) => trial.schedule[name], format: String })),
  ];
  const query = new URLSearchParams({ workload: search.workload, device: search.device });
  const trialsList = card(
    `Trials (${formatCount(trials.length)})`,
    trialsCaption(trials),
    contents.browser && element("p", link(`${contents.browser}/all_trials?${query}`, "Query these trials")),
    table("trials", columns, trials, { order: "Time", isMarked: (trial) => trial.role }),
  );
  return Object.assign(trialsList, { id: "trials" });
}

function absentTrialsCard(record) {
  return card(
    `Trials (${formatCount(record.trials)})`,
    "",
    element("p", "The record was merged or copied here without its trials, so there are no charts of its search."),
    element("p", "To see them, merge the whole database that it was tuned in."),
  );
}

function historyCard(races) {
  const marks = (race) => badges([...(race.isRecord ? ["record"] : []), ...race.marks]);
  return card(
    "History",
    "Every race of this workload on this device. The record is the newest, unless one is pinned or forgotten.",
    table(
      "races",
      [
        { name: "Date (UTC)", value: (race) => race.date, cell: (race) => [formatDate(race.date), " ", marks(race)] },
        { name: "Winner", value: (race) => race.winner, kind: "optional" },
        { name: "Time", value: (race) => race.time_us, format: formatTime },
        { name: "Baseline", value: (race) => race.baseline_us, format: formatTime, kind: "optional" },
        { name: "Speed-up", value: speedupOf, format: formatRatio },
      ],
      races.toReversed(),
    ),
  );
}

function markedTrials(search) {
  const { record } = search;
  const isRecord = (trial) =>
    !trial.outdated &&
    trial.template === record?.template &&
    scheduleWords(trial.schedule) === scheduleWords(record.schedule);
  return trialsOf(search).map((trial) => ({ ...trial, role: isRecord(trial) ? roleOf(record) : "" }));
}

function searchPage(search) {
  const { record } = search;
  const trials = markedTrials(search);
  const timed = trials.filter((trial) => trial.time_us !== null && !trial.outdated);
  const context = [search.device, record?.label, record?.count > 1 && plural(record.count, "call")].filter(Boolean);
  return [
    element(
      "div",
      element("p", link(overviewAddress(search.device), "← All workloads on this device")),
      element("h1", breakable(search.workload)),
      element("p.faint", badges(marksOf(search)), context.join(" · ")),
      element("p.lead", search.headline),
      search.remarks.map((remark) => element("p", remark)),
      commandLine(search.command),
    ),
    record && recordFigures(record),
    element("div.pair", timed.length > 0 && progressCard(search, timed), record && scheduleCard(record)),
    timed.length > 0 && parametersSection(search, timed),
    search.causes.length > 0 && failuresCard(search.causes),
    trials.length > 0 ? trialsCard(search, trials) : record?.trials > 0 && absentTrialsCard(record),
    search.races.length > (record ? 1 : 0) && historyCard(racesOf(search)),
  ];
}

// An address with no device leads to the workload's only one, or to a choice.
function workloadPage(workload = "", device = "") {
  const namesakes = contents.searches.filter((search) => search.workload === workload);
  if (namesakes.length === 0) throw new UnknownAddress(`The report has no workload “${workload}”.`);
  const search = searchOf(workload, device) ?? (!device && namesakes.length === 1 && namesakes[0]);
  if (search) return searchPage(search);
  const links = namesakes.map((each) => link(addressOf(each), each.device || "No device"));
  if (device) throw new UnknownAddress(`The report has ${workload} on these devices, but not on “${device}”:`, links);
  return card(
    "Choose a device",
    `${workload} was tuned on ${plural(links.length, "device")}.`,
    links.map((each) => element("p", each)),
  );
}
