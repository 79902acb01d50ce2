// What tune_model measured: a list of the models, and a page for each.
"use strict";

const MODEL_TIMES = [
  ["eager_us", "Before (eager)", "kept"],
  ["inductor_us", "Inductor", "floor"],
  ["tuned_us", "After tuning", "won"],
];
const modelSpeedup = (model) => (model.tuned_us && model.inductor_us ? model.inductor_us / model.tuned_us : null);
const servedShare = (model) => sum(model.operators.map((row) => (row.is_served ? row.share : 0)));

const siteLink = (site, device) => workloadLink(searchOf(site.workload, device) ?? { ...site, device: null });
const outcomeBadges = (site) => badges([site.outcome, ...(site.provisional ? ["provisional"] : [])]);

function modelsPage() {
  if (contents.models.length === 0) {
    return card(
      "No model has been tuned yet",
      "Each model that is tuned as a whole is listed here, with its times and its operators.",
      commandLine("tuner.tune_model(model, inputs)"),
    );
  }
  const named = (model) => [link(modelAddress(model), model.name), element("div.faint", model.inputs)];
  const columns = [
    { name: "Model", value: (model) => model.name, cell: named },
    { name: "Device", value: (model) => model.device, kind: "optional" },
    { name: "Date (UTC)", value: (model) => model.date, cell: (model) => formatDate(model.date), kind: "optional" },
    { name: "Inductor", value: (model) => model.inductor_us, format: formatTime, kind: "optional" },
    { name: "Tuned", value: (model) => model.tuned_us, format: formatTime, kind: "optional" },
    { name: "Speed-up", value: modelSpeedup, format: formatRatio },
  ];
  const list = table("models", columns, contents.models.toReversed(), { folds: true });
  return card("Models", "A row for each tuning of a model, newest first. The speed-up is over Inductor.", list);
}

function modelTimesCard(model) {
  const measured = MODEL_TIMES.filter(([key]) => model[key]);
  if (measured.length === 0) {
    return card(
      "Time of one call",
      "",
      element("p", "There are no times, because verify=False skips compiling and timing the model."),
      element("p", "To get them, tune it again without that. The trials and records that are stored are kept."),
      commandLine("tuner.tune_model(model, inputs, verify=True)"),
    );
  }
  const times = measured.map(([key]) => model[key]);
  const [unit, size] = timeUnit(Math.max(...times));
  const bars = {
    type: "bar",
    orientation: "h",
    x: times.map((us) => us / size),
    text: times.map(formatTime),
    textposition: "outside",
    marker: { color: measured.map(([, , shade]) => colour(shade)) },
  };
  const names = measured.map(([, name]) => name);
  return card(
    "Time of one call",
    "The whole model, when it was tuned. Shorter is better.",
    chart((width) => ({
      traces: [bars],
      ...rowsLayout(names, width),
      xaxis: titled(`time (${unit})`, { range: [0, (1.5 * Math.max(...times)) / size] }),
    })),
  );
}

function nextStepCard({ next_step: step, device }) {
  const title = "What to tune next";
  if (!step) return card(title, "", nothing("Further tuning has nothing to gain for this model's operators."));
  return card(
    title,
    "Of the model's workloads, this one has the most time at stake.",
    element("p", siteLink(step, device)),
    element("p", step.reason),
    commandLine(step.command),
  );
}

function operatorsCard(model) {
  const described = (row) => [
    row.workload ? siteLink(row, model.device) : element("span.mono", row.operator),
    row.reason ? element("div.faint", row.reason) : null,
  ];
  const shareBar = (row) => Object.assign(element("meter"), { value: row.share, ariaHidden: true });
  const columns = [
    { name: "Operator", value: (row) => row.workload ?? row.operator, cell: described },
    { name: "Outcome", value: (row) => row.outcome, cell: outcomeBadges, kind: "optional" },
    { name: "Calls", value: (row) => row.count, format: formatCount, kind: "optional" },
    { name: "Speed-up", value: (row) => row.speedup, format: formatRatio, kind: "optional" },
    {
      name: "Share",
      value: (row) => row.share,
      format: formatShare,
      cell: (row) => [shareBar(row), element("span.share", formatShare(row.share))],
    },
  ];
  return card(
    "Operators",
    "What each gets from today's records. A hit runs its own record's schedule, a borrowed one that of a nearby " +
      "size, and torch the rest. Calls and shares of the FLOPs are for one call of the model.",
    table("operators", columns, model.operators, { order: "-Share", folds: true }),
  );
}

// What a reader must know before trusting the times.
function modelWarnings(model) {
  const warning = (word, isMarked, sentence, advice) => {
    const count = model.operators.filter(isMarked).length;
    const some = `${formatCount(count)} of its ${plural(model.operators.length, "operator")}`;
    return count > 0 && element("p.card.warning", badge(word), ` For ${some}, ${sentence}. ${advice}`);
  };
  return [
    warning(
      "provisional",
      (row) => row.provisional,
      "the race was disturbed or cut short",
      "Tune the model again when the machine is quiet.",
    ),
    warning(
      "out of date",
      (row) => model.tuned_us && row.is_served !== row.was_served,
      "today's records give another kernel than was timed here",
      "Tune the model again for new times.",
    ),
  ];
}

function modelPage(id) {
  const model = contents.models.find((each) => each.id === id);
  if (!model) throw new UnknownAddress("The report has no such model.", [link("#/models", "All models")]);
  const options = Object.fromEntries(Object.entries(model.options).filter(([, value]) => value !== null));
  const earlier = model.eager_us && `${formatTime(model.eager_us)} before, in eager mode`;
  return [
    element(
      "div",
      element("p", link("#/models", "← All models")),
      element("h1", model.name),
      element("p.faint", [model.device, model.inputs, `${formatDate(model.date)} UTC`].filter(Boolean).join(" · ")),
      Object.keys(options).length > 0 && chips(options),
    ),
    modelWarnings(model),
    element(
      "div.figures",
      modelSpeedup(model) && [
        figure("After tuning", formatTime(model.tuned_us), earlier),
        figure("Inductor", formatTime(model.inductor_us), "torch.compile alone"),
        figure("Speed-up", formatRatio(modelSpeedup(model)), "over Inductor"),
      ],
      figure("Served", formatShare(servedShare(model)), "of the FLOPs run on tuned schedules today"),
    ),
    model.layer.length > 0 && layerCard(model),
    element("div.pair", modelTimesCard(model), nextStepCard(model)),
    operatorsCard(model),
  ];
}
