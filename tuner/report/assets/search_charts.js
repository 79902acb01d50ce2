// The charts of one search: its progress, and what its parameters do.
"use strict";

const trialHover = (trial) =>
  hoverLines(
    `#${trial.number}: ${formatTime(trial.time_us)}`,
    trialMarks(trial).join(", "),
    scheduleWords(trial.schedule),
  );

// The race stands in a column of its own, after the trials, since it is timed in another way. The baseline's line
// crosses the trials only where they can be compared with it.
function raceTraces({ record, has_chained_trials }, raced, [first, last], x) {
  const wins = (us) => us < record.baseline_us;
  const isComparable = !has_chained_trials && raced.every((trial) => wins(trial.time_us) === wins(record.own_us));
  const reach = (x - last) / 2;
  const baseline = {
    mode: "lines",
    name: `baseline (${record.baseline})`,
    x: [isComparable ? first - 0.5 : x - reach, x + reach],
    y: [record.baseline_us, record.baseline_us],
    line: { color: colour("ink"), width: 1.5, dash: isComparable ? "dash" : "dot" },
  };
  const ours = {
    mode: "markers",
    name: "its time in the race",
    marker: { symbol: "circle-open", size: 10, color: colour("ink"), line: { width: 2 } },
    x: [x],
    y: [record.own_us],
    hovertext: [hoverLines(`ours: ${formatTime(record.own_us)}`, `baseline: ${formatTime(record.baseline_us)}`)],
  };
  return [ours, baseline];
}

function progressCard(search, timed) {
  const { record } = search;
  let best = Infinity;
  const bestSoFar = timed.map((trial) => (best = Math.min(best, trial.time_us)));
  const numbers = timed.map((trial) => trial.number);
  const points = (template, place) => {
    const members = timed.filter((trial) => trial.template === template);
    return {
      mode: "markers",
      name: template,
      marker: { size: 7, color: paletteColour(place), opacity: members.map((trial) => (trial.disturbed ? 0.2 : 0.6)) },
      x: members.map((trial) => trial.number),
      y: members.map((trial) => trial.time_us),
      hovertext: members.map(trialHover),
    };
  };
  const raced = timed.filter((trial) => trial.role);
  const star = () => ({
    mode: "markers",
    name: raced[0]?.role,
    marker: { symbol: "star", size: 15, color: colour("ink") },
    x: raced.map((trial) => trial.number),
    y: raced.map((trial) => trial.time_us),
    hovertext: raced.map(trialHover),
  });
  const [first, last] = [numbers[0], numbers.at(-1)];
  const raceX = last + Math.max(1, (last - first) / 8);
  const raceTimes = record ? [record.own_us, record.baseline_us] : [];
  const raceColumn = () => ({
    shapes: [
      {
        ...{ type: "rect", x0: (last + raceX) / 2, x1: (3 * raceX - last) / 2, yref: "paper", y0: 0, y1: 1 },
        ...{ layer: "below", fillcolor: colour("wash"), line: { width: 0 } },
      },
    ],
    annotations: [{ text: "race", x: raceX, yref: "paper", y: 1, yanchor: "top", showarrow: false }],
  });
  return card(
    "Best so far",
    search.has_chained_trials
      ? "Each dot is a trial, timed in a chain of its own calls. The race times each kernel alone, which takes longer."
      : "Each dot is a trial. The record's time comes from the race afterwards, not from these.",
    chart(() => ({
      traces: [
        ...distinct(timed.map((trial) => trial.template)).map(points),
        {
          mode: "lines",
          name: "best so far",
          x: numbers,
          y: bestSoFar,
          line: { shape: "hv", color: colour("won"), width: 2.5 },
        },
        star(),
        ...(record ? raceTraces(search, raced, [first, last], raceX) : []),
      ],
      ...(record && raceColumn()),
      xaxis: titled("trial", { showgrid: false, dtick: last - first < 10 ? 1 : undefined }),
      yaxis: logAxis("time", [...timed.map((trial) => trial.time_us), ...raceTimes], timeTick),
    })),
  );
}

function importanceCard(shares) {
  const [names, values] = [Object.keys(shares), Object.values(shares)];
  const bars = () => ({
    type: "bar",
    orientation: "h",
    x: values,
    text: values.map(formatShare),
    textposition: "outside",
    cliponaxis: false,
    marker: { color: PALETTE[0] },
  });
  return card(
    "Parameter importance",
    "How strongly the fastest trials agree on a value, by Optuna's PED-ANOVA.",
    names.length === 0
      ? nothing(`This needs ${contents.fewest_trials} undisturbed trials of the template, with different times.`)
      : chart((width) => ({
          traces: [bars()],
          ...rowsLayout(names, width),
          height: Math.min(340, 50 + 56 * names.length),
          xaxis: { tickformat: ".0%", range: [0, 1.12 * values[0]] },
        })),
  );
}

function heatMap(trials, across, up) {
  const valuesOf = (name) => distinct(trials.map((trial) => String(trial.schedule[name]))).sort(compare);
  const [columns, rows] = [valuesOf(across), valuesOf(up)];
  const cells = rows.map(() => columns.map(() => []));
  for (const { schedule, time_us } of trials) {
    cells[rows.indexOf(String(schedule[up]))][columns.indexOf(String(schedule[across]))].push(time_us);
  }
  const fastest = trials.reduce((least, trial) => Math.min(least, trial.time_us), Infinity);
  const eachCell = (read, empty) =>
    cells.map((row) => row.map((times) => (times.length ? read(Math.min(...times), times) : empty)));
  const axis = (name, values) =>
    titled(name, {
      tickvals: [...values.keys()],
      ticktext: values.map(inert),
      ticks: "",
      tickangle: "auto",
      showgrid: false,
    });
  const ofCell = (us, times) => `${formatTime(us)}, the best of ${plural(times.length, "trial")}`;
  const outline = ({ schedule }) => {
    const [x, y] = [columns.indexOf(String(schedule[across])), rows.indexOf(String(schedule[up]))];
    return {
      type: "rect",
      x0: x - 0.48,
      x1: x + 0.48,
      y0: y - 0.47,
      y1: y + 0.47,
      line: { color: colour("ink"), width: 3 },
    };
  };
  return chart((width) => ({
    shapes: trials
      .filter((trial) => trial.role)
      .slice(0, 1)
      .map(outline),
    traces: [
      {
        type: "heatmap",
        xgap: 2,
        ygap: 2,
        hoverongaps: false,
        showscale: false,
        z: eachCell((us) => fastest / us, null),
        zmax: 1,
        zmin: 0.4,
        colorscale: [
          [0, "#eef2f7"],
          [0.6, "#a5d8c5"],
          [1, "#0b7a57"],
        ],
        text: eachCell(formatTime, ""),
        texttemplate: width / columns.length > 62 && rows.length < 14 ? "%{text}" : "",
        textfont: { size: 12 },
        hovertext: eachCell(ofCell, ""),
      },
    ],
    height: 280,
    xaxis: axis(across, columns),
    yaxis: axis(up, rows),
  }));
}

function heatMapCard(trials, shares) {
  const varies = (name) => distinct(trials.map((trial) => trial.schedule[name])).length > 1;
  const names = distinct([...Object.keys(shares), ...trials.flatMap((trial) => Object.keys(trial.schedule))]);
  const ranked = [...names.filter(varies), ...names.filter((name) => !varies(name))];
  if (ranked.length === 0) return card("Heat map", "", nothing("The template has no parameters."));
  const [across, up] = [choiceOf("across", ranked), choiceOf("up", ranked, ranked[1])];
  const role = trials.find((trial) => trial.role)?.role;
  return card(
    "Heat map",
    "The best time for each pair of values. Darker is faster, and a gap has no timed trial." +
      (role ? ` The outline holds the ${role === "winner" ? role : "record's schedule"}.` : ""),
    element("div.controls", dropdown("Across", ranked, across), dropdown("Up", ranked, up)),
    heatMap(trials, across, up),
  );
}

function parametersSection(search, timed) {
  const templates = distinct(timed.toSorted((a, b) => a.time_us - b.time_us).map((trial) => trial.template));
  const usual = templates.includes(search.record?.template) ? search.record.template : templates[0];
  const template = choiceOf("template", templates, usual);
  const shares = search.importance[template] ?? {};
  const trials = timed.filter((trial) => trial.template === template);
  return [
    templates.length > 1 && element("div.controls", dropdown("Template", templates, template, ["across", "up"])),
    element("div.pair", importanceCard(shares), heatMapCard(trials, shares)),
  ];
}
