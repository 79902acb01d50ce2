// The report's contents, and how figures are written.
"use strict";

const contents = JSON.parse(document.getElementById("contents").textContent);

const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const geometricMean = (values) => Math.exp(sum(values.map(Math.log)) / values.length);
const collator = new Intl.Collator("en", { numeric: true });
const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));

const formatCount = (count) => count.toLocaleString("en");
const formatRatio = (ratio) => (ratio > 0 && ratio < 0.1 ? `1/${formatRate(1 / ratio)}×` : `${ratio.toFixed(2)}×`);
const formatShare = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const formatDate = (iso) => iso.slice(0, 16).replace("T", " ");
const formatSeconds = (seconds) => (seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`);
const formatRate = (rate) => String(Number(rate.toPrecision(3)));
const formatInterval = (record) => `${record.speedup_low.toFixed(2)} to ${formatRatio(record.speedup_high)}`;
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const scheduleWords = (schedule) =>
  Object.entries(schedule)
    .map((pair) => pair.join("="))
    .join(" ");

function formatTime(us) {
  if (us < 0) return `−${formatTime(-us)}`;
  if (us >= 1e6) return `${(us / 1e6).toFixed(2)} s`;
  return us >= 1e3 ? `${(us / 1e3).toFixed(2)} ms` : `${us.toFixed(us > 0 && us < 1 ? 3 : 1)} µs`;
}

// One unit for all of these rates, and how many of it make a TFLOP/s.
const rateUnit = (tflops) => (tflops.some((rate) => rate >= 1) ? ["TFLOP/s", 1] : ["GFLOP/s", 1e3]);

function formatFlops(tflops) {
  const [unit, scale] = rateUnit([tflops]);
  return `${formatRate(tflops * scale)} ${unit}`;
}

const operatorOf = (search) => search.workload.split(":")[0];
const speedupOf = (race) => race.baseline_us / race.time_us;
const tflopsOf = (record, us = record.time_us) => record.flops / us / 1e6;
const savedUs = (record) => (record.baseline_us - record.time_us) * record.count;
const limitShare = (record) => record.limits && record.limits.floor_us / record.time_us;
const slackUs = (record) => (record.limits ? Math.max(0, record.time_us - record.limits.floor_us) * record.count : 0);
const isServed = (search) => Boolean(search.record) && search.outcome !== "stale";
const searchOf = (workload, device) =>
  contents.searches.find((search) => search.workload === workload && search.device === device);

// A record that was merged without its trials still knows how many there were.
const trialCount = (search) => Math.max(search.trials.status.length, search.record?.trials ?? 0);

function trialsOf({ trials }) {
  const [outdated, disturbed] = [new Set(trials.outdated), new Set(trials.disturbed)];
  return trials.candidate.map((candidate, place) => {
    const [layout, ...values] = contents.candidates[candidate];
    const [template, ...names] = contents.layouts[layout];
    return {
      number: place + 1,
      template,
      schedule: Object.fromEntries(names.map((name, position) => [name, values[position]])),
      status: contents.statuses[trials.status[place]],
      time_us: trials.time_us[place],
      log: contents.logs[trials.log[place]],
      outdated: outdated.has(place),
      disturbed: disturbed.has(place),
    };
  });
}

// The races come oldest first.
function racesOf(search) {
  return search.races.map(([run, date, winner, time_us, baseline_us, marks], place) => {
    return { run, date, winner, time_us, baseline_us, marks, isRecord: place === search.record?.race };
  });
}

// The device that was raced on last comes first.
function deviceKeys() {
  const lastRace = (search) => racesOf(search).at(-1)?.date ?? "";
  const newestFirst = contents.searches.toSorted((a, b) => compare(lastRace(b), lastRace(a)));
  return distinct(newestFirst.map((search) => search.device)).filter(Boolean);
}
