// The charts of the overview.
"use strict";

const SPEEDUP_GROUPS = {
  "schedule won": { shade: "won" },
  provisional: { shade: "slack" },
  pinned: { shade: "floor" },
  stale: { shade: "warn" },
  "baseline kept": { shade: "faint", symbol: "circle-open" },
  withdrawn: { shade: "bad", symbol: "x" },
};

function speedupItem(search) {
  const { record, outcome, workload } = search;
  const [ours, theirs] = [formatTime(record.own_us), formatTime(record.baseline_us)];
  const heading = [workload, record.label, `speed-up ${formatRatio(record.speedup)}`];
  if (outcome === "withdrawn") {
    return { search, ratio: 1, group: outcome, hover: hoverLines(...heading, `withdrawn as ${record.withdrawn}`) };
  }
  const ratio = record.baseline_us / record.own_us;
  const hover = hoverLines(
    ...heading,
    `${record.baseline}: ${theirs}`,
    `${record.template}: ${ours}, ${formatRatio(ratio)} as fast (${formatInterval(record)})`,
  );
  const group = { won: record.provisional ? "provisional" : "schedule won", baseline: "baseline kept" }[outcome];
  return {
    search,
    ratio,
    value: record.speedup,
    low: record.speedup_low,
    high: record.speedup_high,
    group: group ?? outcome,
    hover,
  };
}

function speedupCard(recorded) {
  return card(
    "Speed-up by workload",
    "Whiskers are 99% intervals. Where the baseline was kept, there is no bar, and a ring marks the best schedule.",
    ratioChart(recorded.map(speedupItem), SPEEDUP_GROUPS, "times as fast as the baseline"),
  );
}

function timeCard(served) {
  const weight = ({ record }) => record.baseline_us * record.count;
  const largest = served.toSorted((a, b) => weight(b) - weight(a)).slice(0, barsShown());
  const [unit, size] = timeUnit(weight(largest[0]));
  const parts = [
    ["needed at the device's limit", "floor", (record) => record.time_us * record.count - slackUs(record)],
    ["left to gain", "slack", slackUs],
    ["saved", "won", (record) => Math.max(0, savedUs(record))],
  ];
  const bars = ([name, shade, part]) => ({
    type: "bar",
    orientation: "h",
    name,
    marker: { color: colour(shade) },
    x: largest.map(({ record }) => part(record) / size),
    hovertext: largest.map(({ workload, record }) =>
      hoverLines(workload, `${name}: ${formatTime(part(record))} in ${plural(record.count, "call")}`),
    ),
    customdata: largest.map(addressOf),
  });
  const scope = largest.length < served.length ? `The ${largest.length} largest. ` : "";
  return card(
    "Time saved, and left to gain",
    `${scope}Each bar is the baseline's time × count.`,
    chart((width) => ({
      traces: parts.map(bars),
      barmode: "stack",
      ...rowsLayout(shortNames(largest), width),
      margin: { l: 8, r: 16, t: 44, b: 8 },
      xaxis: titled(`time × count (${unit})`, { side: "top" }),
    })),
  );
}

// The compute limit differs by type. Limits that lie close together share a roof.
function roofsOf(searches) {
  const peak = (search) => search.record.peak_flops_per_s;
  const groups = [];
  for (const search of searches.toSorted((a, b) => peak(b) - peak(a))) {
    if (groups.length === 0 || peak(search) < peak(groups.at(-1)[0]) / 1.5) groups.push([]);
    groups.at(-1).push(search);
  }
  return groups.map((group) => ({
    tflops: peak(group[0]) / 1e12,
    terabytes: Math.max(...group.map((search) => search.record.peak_bytes_per_s)) / 1e12,
  }));
}

function rooflineCard(served) {
  const known = served.filter(({ record }) => record.limits && record.bytes_moved);
  const caption =
    "Dots are winners, rings their baselines. The roof is the device's measured bandwidth and compute " +
    "limit; data that stays in a cache can pass it.";
  if (known.length === 0) return card("Roofline", "", nothing("No workload here has known work and measured limits."));
  const intensity = ({ record }) => record.flops / record.bytes_moved;
  const roofs = roofsOf(known);
  const xs = [
    ...known.map(intensity),
    ...roofs.flatMap((roof) => [0.5, 2].map((side) => (side * roof.tflops) / roof.terabytes)),
  ];
  const ys = [
    ...known.flatMap(({ record }) => [tflopsOf(record), tflopsOf(record, record.baseline_us)]),
    roofs[0].tflops,
  ];
  const [unit, scale] = rateUnit(ys);
  const roofLine = ({ tflops, terabytes }) => {
    const x = [Math.min(...xs) / 10, tflops / terabytes, Math.max(...xs) * 10];
    return {
      mode: "lines",
      x,
      y: [x[0] * terabytes, tflops, tflops],
      line: { color: colour("faint"), width: 1.5 },
      name: `${formatRate(1000 * terabytes)} GB/s, ${formatFlops(tflops)}`,
    };
  };
  const points = (operator, place) => {
    const members = known.filter((search) => operatorOf(search) === operator);
    const marks = (time, symbol, who) => ({
      mode: "markers",
      name: symbol === "circle" && operator,
      marker: { symbol, size: known.length > 100 ? 5 : 9, color: paletteColour(place), opacity: 0.85 },
      x: members.map(intensity),
      y: members.map(({ record }) => tflopsOf(record, record[time])),
      hovertext: members.map(({ workload, record }) =>
        hoverLines(workload, `${record[who]}: ${formatFlops(tflopsOf(record, record[time]))}`),
      ),
      customdata: members.map(addressOf),
    });
    return [marks("baseline_us", "circle-open", "baseline"), marks("time_us", "circle", "winner")];
  };
  return card(
    "Roofline",
    caption,
    chart(() => ({
      traces: [...roofs.map(roofLine), ...distinct(known.map(operatorOf)).flatMap(points)],
      xaxis: logAxis("FLOPs per byte", xs, formatRate),
      yaxis: logAxis(unit, ys, (tflops) => formatRate(tflops * scale)),
    })),
  );
}
