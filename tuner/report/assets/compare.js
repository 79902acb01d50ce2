// Two devices, or two runs, side by side.
"use strict";

// A side is a device's records, or what one run raced on one device. It maps workloads to races.
function comparableSides() {
  const sides = new Map(deviceKeys().map((device) => [device, { name: device, races: new Map() }]));
  const runs = new Map(contents.runs.map((run) => [run.number, run]));
  const raced = contents.searches.flatMap((search) => racesOf(search).map((race) => ({ ...race, search })));
  for (const race of raced.filter(({ isRecord }) => isRecord)) {
    sides.get(race.search.device).races.set(race.search.workload, race);
  }
  for (const race of raced.filter(({ run }) => runs.has(run)).sort((a, b) => b.run - a.run)) {
    const [run, { device, workload }] = [runs.get(race.run), race.search];
    const key = `${run.id.slice(0, 12)} ${device}`; // a run's number changes when older runs are merged in
    if (!sides.has(key)) sides.set(key, { name: `${runName(run)} on ${device}`, races: new Map() });
    sides.get(key).races.set(workload, race);
  }
  return new Map([...sides].filter(([, side]) => side.races.size));
}

const isStale = ({ a, b }) => [...a.marks, ...b.marks].includes("stale");

function ratiosCard(rows, first, second) {
  const shared = rows.filter((row) => row.ratio);
  if (shared.length === 0) return card("B against A", "", nothing("They have no workload in common."));
  const timeLine = (side, race) => [`${side}: ${formatTime(race.time_us)}`, ...race.marks].join(", ");
  const items = shared.map((row) => ({
    ...row,
    group: isStale(row) ? "a stale record" : row.ratio >= 1 ? "B is faster" : "A is faster",
    hover: hoverLines(row.search.workload, timeLine("A", row.a), timeLine("B", row.b)),
  }));
  const mean = geometricMean(shared.map((row) => row.ratio));
  const verdict = mean >= 1 ? `B is ${formatRatio(mean)} as fast as A` : `A is ${formatRatio(1 / mean)} as fast as B`;
  const stale = shared.filter(isStale).length;
  const groups = {
    "B is faster": { shade: "won" },
    "A is faster": { shade: "floor" },
    "a stale record": { shade: "warn" },
  };
  return card(
    "B against A",
    `A is ${first.name}. B is ${second.name}.`,
    element("p", `${verdict}: the geometric mean over ${plural(shared.length, "shared workload")}.`),
    stale > 0 && element("p", `For ${formatCount(stale)} of them, a time is of a kernel that has since changed.`),
    ratioChart(items, groups, "A's time / B's time"),
  );
}

function sideBySideCard(rows) {
  const sideColumns = (name, side) => [
    { name: `${name} winner`, value: (row) => row[side]?.winner, kind: "optional" },
    {
      name: `${name} speed-up`,
      value: (row) => row[side] && speedupOf(row[side]),
      format: formatRatio,
      kind: "optional",
    },
    {
      name: `${name} time`,
      value: (row) => row[side]?.time_us,
      format: formatTime,
      cell: (row) => [formatTime(row[side].time_us), row[side].marks.map((mark) => element("div", badge(mark)))],
    },
  ];
  const columns = [
    { name: "Workload", value: (row) => row.search.workload, cell: (row) => workloadLink(row.search) },
    ...sideColumns("A", "a"),
    ...sideColumns("B", "b"),
    { name: "A / B", value: (row) => row.ratio, format: formatRatio },
  ];
  return card(
    "Side by side",
    "The winners' times, and their speed-ups over their own baselines.",
    table("pairs", columns, rows, { order: "-A / B" }),
  );
}

// Two devices, or else two runs, that have a workload in common. B is the newest that has such a partner.
function firstPair(sides) {
  const devices = deviceKeys().filter((key) => sides.has(key));
  const overlap = (a, b) => [...sides.get(a).races.keys()].some((workload) => sides.get(b).races.has(workload));
  for (const newestFirst of [devices, [...sides.keys()].slice(devices.length)]) {
    for (const [place, b] of newestFirst.entries()) {
      const a = newestFirst.slice(place + 1).find((key) => overlap(key, b));
      if (a) return [a, b];
    }
  }
  return ["", ""];
}

function comparePage() {
  const sides = comparableSides();
  const keys = [...sides.keys()];
  if (!stateOf("a") !== !stateOf("b")) throw new UnknownAddress("It names only one of the two sides to compare.");
  const [a, b] = stateOf("a") ? [choiceOf("a", keys), choiceOf("b", keys)] : firstPair(sides);
  if (!a) {
    return card(
      "Nothing to compare yet",
      "This page sets two devices, or two runs, side by side. No two of them have a workload in common.",
      element("p", "Race the records again and store the results:"),
      commandLine("tuner bench --update"),
      element("p", "Or add another machine's records:"),
      commandLine("tuner merge OTHER.db"),
    );
  }
  setState({ a, b }); // the defaults change as the database grows
  const [first, second] = [sides.get(a), sides.get(b)];
  const rows = distinct([...first.races.keys(), ...second.races.keys()]).map((workload) => {
    const [a, b] = [first.races.get(workload), second.races.get(workload)];
    return { search: (b ?? a).search, a, b, ratio: a && b ? a.time_us / b.time_us : null };
  });
  const options = [...sides].map(([key, side]) => [key, side.name]);
  return [
    element("div.controls.long", dropdown("A", options, a), dropdown("B", options, b)),
    ratiosCard(rows, first, second),
    sideBySideCard(rows),
  ];
}
