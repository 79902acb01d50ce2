// The runs, and where their time went.
"use strict";

const RUNS_CHARTED = 20;
const runName = (run) => `#${run.number + 1} ${run.command}, ${formatDate(run.started)}`;
const runSeconds = (run) => sum(Object.values(run.seconds));

function phasesCard(ended) {
  const runs = ended.slice(0, RUNS_CHARTED);
  const phases = distinct([...contents.phases, ...runs.flatMap((run) => Object.keys(run.seconds))]);
  const bars = (phase, place) => ({
    type: "bar",
    orientation: "h",
    name: phase,
    marker: { color: phase === "idle" ? colour("kept") : paletteColour(place) },
    x: runs.map((run) => run.seconds[phase] ?? 0),
    hovertext: runs.map((run) => {
      const seconds = run.seconds[phase] ?? 0;
      return hoverLines(`${phase}: ${formatSeconds(seconds)}, ${formatShare(seconds / runSeconds(run))}`);
    }),
  });
  return card(
    "Where the time went",
    runs.length < ended.length ? `The newest ${runs.length} runs.` : "Newest first.",
    chart((width) => ({
      traces: phases.map(bars),
      barmode: "stack",
      ...rowsLayout(runs.map(runName), width),
      xaxis: titled("seconds"),
    })),
  );
}

function runDetails(run) {
  const written = (value) => (typeof value === "object" ? JSON.stringify(value) : value);
  const settings = Object.entries(run.settings).filter(([, value]) => value !== null);
  const failures = Object.entries(run.failures).map((pair) => pair.join(": "));
  return [
    element("span.faint", settings.map(([name, value]) => `${name}=${written(value)}`).join(" ")),
    failures.length > 0 && logDetails(plural(failures.length, "failed workload"), failures.join("\n")),
  ];
}

function runsPage() {
  const runs = contents.runs.toReversed();
  if (runs.length === 0) return card("No runs", "Each tune, bench and revalidate command will be listed here.");
  const ended = runs.filter(runSeconds);
  return [
    ended.length > 0 && phasesCard(ended),
    card(
      "Runs",
      "Dates are in UTC.",
      table(
        "runs",
        [
          { name: "Run", value: (run) => run.number, cell: runName },
          { name: "Outcome", value: (run) => run.outcome, cell: (run) => badge(run.outcome) },
          { name: "Length", value: (run) => runSeconds(run) || null, format: formatSeconds },
          { name: "Trials", value: (run) => run.trials, format: formatCount },
          { name: "Races", value: (run) => run.records, format: formatCount, kind: "optional" },
          { name: "Settings", value: (run) => JSON.stringify(run.settings), cell: runDetails },
        ],
        runs,
      ),
    ),
  ];
}
