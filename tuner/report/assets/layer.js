// One layer of a model as two strips of kernels, ours and Inductor's, on one scale of time.
"use strict";

const isTimed = (kernel) => kernel.time_us !== undefined;
const hasUntimed = (kernel) => !isTimed(kernel) || kernel.after.length > 0;
const totalUs = (kernels, key) => sum(kernels.filter(isTimed).map((kernel) => kernel[key]));
const glueWords = (kernel) => `Inductor's own code for ${kernel.after.join(", ")}`;

function segment(kind, us, hover, ...children) {
  const node = Object.assign(element(`span.${kind}`, children), { title: hover });
  node.style.flexGrow = us;
  return node;
}

// `kindOf` gives a kernel its shade. What has no measured time is a mark with no width to speak of.
function strip(name, kernels, key, longestUs, kindOf) {
  const segments = (kernel) => {
    const [us, lostUs] = [kernel[key], key === "time_us" ? kernel.lost_us : 0];
    const label = [element("b", String(kernel.number)), element("span", kernel.workload.split(":")[0])];
    const hover = `${kernel.number}. ${kernel.name}: ${isTimed(kernel) ? formatTime(us) : "not timed"}`;
    return [
      kernel.after.length > 0 && segment("untimed", 0, glueWords(kernel)),
      lostUs > 0 && segment("lost", lostUs / longestUs, `${formatTime(lostUs)} lost to the break`),
      isTimed(kernel) ? segment(kindOf(kernel), (us - lostUs) / longestUs, hover, label) : segment("untimed", 0, hover),
    ];
  };
  const omitted = kernels.some(hasUntimed) && element("span.faint", ", and what is not timed");
  const heading = element("p", element("strong", name), ` ${formatTime(totalUs(kernels, key))}`, omitted);
  return [heading, element("div.strip", kernels.map(segments))];
}

function stripLegend(kernels) {
  const entries = [
    ["ours", "our kernel", true],
    ["theirs", "torch's kernel", true],
    ["lost", "lost where the chain breaks", kernels.some((kernel) => kernel.lost_us > 0)],
    ["untimed", "not timed", kernels.some(hasUntimed)],
  ];
  return element(
    "div.legend",
    entries.map(([kind, name, isShown]) => isShown && element("span", element(`i.${kind}`), name)),
  );
}

function breaksSentence(kernels) {
  const stops = kernels.flatMap((kernel) => [
    ...(kernel.after.length ? [`before ${kernel.number}`] : []),
    ...(kernel.is_served ? [] : [`at ${kernel.number}`]),
  ]);
  if (!kernels.some((kernel) => kernel.is_served)) return "Torch runs all of it.";
  if (stops.length === 0) return "Our kernels run as one unbroken chain.";
  const lostUs = totalUs(kernels, "lost_us");
  const cost = lostUs > 0 ? ` Our kernels after these breaks lose ${formatTime(lostUs)}.` : "";
  return `Torch's kernels break the chain ${new Intl.ListFormat("en").format(stops)}.${cost}`;
}

function kernelsTable(kernels, device) {
  const described = (kernel) => [
    `${kernel.number}. `,
    siteLink(kernel, device),
    kernel.timed_at ? element("div.faint", `Timed as ${kernel.timed_at}.`) : null,
    kernel.after.length > 0 && element("div.faint", `After ${glueWords(kernel)}.`),
  ];
  const runs = (kernel) => (kernel.is_served && !kernel.provisional ? kernel.runs : outcomeBadges(kernel));
  const timeOf = (key, remark) => ({
    value: (kernel) => kernel[key],
    format: formatTime,
    cell: (kernel) => [formatTime(kernel[key]), element("div.faint", remark(kernel))],
  });
  const columns = [
    { name: "Kernel", value: (kernel) => kernel.number, cell: described },
    { name: "Runs", value: (kernel) => kernel.outcome, cell: runs, kind: "optional" },
    { name: "Ours", ...timeOf("time_us", (kernel) => (kernel.is_chained ? "in a chain" : "alone")) },
    { name: "Inductor", ...timeOf("baseline_us", (kernel) => kernel.baseline) },
  ];
  return table("layer", columns, kernels, { shown: 12, folds: true });
}

function layerCard({ layer, layer_count, device }) {
  const kernels = layer.map((kernel, place) => ({ ...kernel, number: place + 1 }));
  const title = layer_count > 1 ? `One of its ${formatCount(layer_count)} layers` : "Its kernels, in order";
  if (!kernels.some(isTimed)) return card(title, "", nothing("None of them has a record with times today."));
  const longestUs = Math.max(totalUs(kernels, "time_us"), totalUs(kernels, "baseline_us"));
  const chainRule = kernels.some((kernel) => kernel.is_chained || kernel.lost_us > 0)
    ? "A kernel of ours that follows another has its time in a chain of its own calls, and any other its time alone. "
    : "";
  const caption =
    `Each is as wide as the time in its record, measured outside the model. ${chainRule}Inductor's side has each ` +
    "record's fastest baseline, timed alone. The table says which: Inductor's own code is not always raced.";
  const layout = card(
    title,
    caption,
    stripLegend(kernels),
    strip("Ours", kernels, "time_us", longestUs, (kernel) => (kernel.is_served ? "ours" : "theirs")),
    strip("Inductor", kernels, "baseline_us", longestUs, () => "theirs"),
    element("p.breaks", breaksSentence(kernels)),
    kernelsTable(kernels, device),
  );
  return Object.assign(layout, { id: "layer" });
}
