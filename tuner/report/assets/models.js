// What tune_model measured: a list of the models, and a page for each.
"use strict";

const MODEL_TIMES = [
  ["eager_us", "Before (eager)", "kept"],
  ["inductor_us", "Inductor", "floor"],
  ["tuned_us", "After tuning", "won"],
];
const modelSpeedup = (model) => (model.tuned_us && model.inductor_us ? model.inductor_us / model.tuned_us : null);
const servedShare = (model) => sum(model.operators.map((row) => (row.is_served ? row.share : 0)));

function modelsPage() {
  if (contents.models.length === 0) {
    return card(
      "No model has been tuned yet",
      "Each model that is tuned as a whole is listed here, with its times and its operators.",
      commandLine("tuner tune hf:NAME\ntuner tune model.pt2"),
      element("p", "From Python, call ", element("code", "tuner.tune_model(model, inputs)"), "."),
    );
  }
  const named = (model) => [link(modelAddress(model), model.name), element("div.faint", model.inputs)];
  const columns = [
    { name: "Model", value: (model) => model.name, cell: named },
    { name: "Device", value: (model) => model.device, kind: "optional" },
    { name: "Date (UTC)", value: (model) => model.date, cell: (model) => formatDate(model.date) },
    { name: "Inductor", value: (model) => model.inductor_us, format: formatTime, kind: "optional" },
    { name: "Tuned", value: (model) => model.tuned_us, format: formatTime, kind: "optional" },
    { name: "Speed-up", value: modelSpeedup, format: formatRatio },
  ];
  const list = table("models", columns, contents.models, { order: "-Date (UTC)" });
  return card("Models", "A row for each time that a model was tuned. The speed-up is over Inductor.", list);
}

function modelTimesCard(model) {
  const measured = MODEL_TIMES.filter(([key]) => model[key]);
  if (measured.length === 0) return card("Time of one call", "", nothing("The model was tuned, but not timed."));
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
    "The whole model. Shorter is better.",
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
    element("p", workloadLink(searchOf(step.workload, device) ?? { ...step, device: null })),
    element("p", step.reason),
    commandLine(step.command),
  );
}

function operatorsCard(model) {
  const searchFor = (row) => searchOf(row.workload, model.device);
  const described = (row) => [
    row.workload ? workloadLink(searchFor(row) ?? { ...row, device: null }) : element("span.mono", row.operator),
    row.reason ? element("div.faint", row.reason) : null,
  ];
  const shareBar = (row) => Object.assign(element("meter"), { value: row.share, ariaHidden: true });
  const columns = [
    { name: "Operator", value: (row) => row.workload ?? row.operator, cell: described },
    { name: "Outcome", value: (row) => row.outcome, cell: (row) => badge(row.outcome) },
    { name: "Calls", value: (row) => row.count, format: formatCount, kind: "optional" },
    {
      name: "Speed-up",
      value: (row) => (row.is_served ? searchFor(row)?.record?.speedup : null),
      format: formatRatio,
      kind: "optional",
    },
    {
      name: "Share",
      value: (row) => row.share,
      format: formatShare,
      cell: (row) => [shareBar(row), element("span.share", formatShare(row.share))],
    },
  ];
  return card(
    "Operators",
    "Shares are of the model's FLOPs. A hit runs its own record's schedule, and a borrowed one that of a nearby size. " +
      "Torch runs the rest.",
    table("operators", columns, model.operators, { order: "-Share" }),
  );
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
    element(
      "div.figures",
      modelSpeedup(model) && [
        figure("After tuning", formatTime(model.tuned_us), earlier),
        figure("Inductor", formatTime(model.inductor_us), "torch.compile alone"),
        figure("Speed-up", formatRatio(modelSpeedup(model)), "over Inductor"),
      ],
      figure("Served", formatShare(servedShare(model)), "of the FLOPs run on tuned schedules"),
    ),
    element("div.pair", modelTimesCard(model), nextStepCard(model)),
    operatorsCard(model),
  ];
}
