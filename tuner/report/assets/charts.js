// Plotly, in the page's colours.
"use strict";

const BARS_AT_FIRST = 50;
const CHARACTER_PIXELS = 7;
const PHONE_PIXELS = 420;
const PALETTE = ["#3b6fe0", "#e08a1e", "#12936a", "#9a5bd6", "#d6528c", "#1aa3b8", "#8a8f3a"];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const paletteColour = (place) => PALETTE[place % PALETTE.length];

// Plotly reads some tags in any text that it is given.
const inert = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hoverLines = (...lines) => lines.filter(Boolean).map(inert).join("<br>");
const titled = (text, axis = {}) => ({ title: { text: inert(text), standoff: 8, font: { size: 12 } }, ...axis });

// Plotly's own legend wraps within the plot's width, which long names leave narrow.
function legendEntry({ name, type, marker, line }) {
  const swatch = element(`i.${type ?? (line ? "line" : (marker.symbol ?? "circle"))}`);
  Object.assign(swatch.style, { color: (line ?? marker).color, borderTopStyle: line?.dash ? "dashed" : "" });
  return element("span", swatch, name);
}

// A finger cannot point without clicking, so a tap shows what pointing would, with a link in place of the jump.
function showTapped(readout, { hovertext, customdata }) {
  const lines = (hovertext ?? "").split("<br>").filter(Boolean);
  const text = (line) => new DOMParser().parseFromString(line, "text/html").body.textContent;
  fill(
    readout,
    lines.map((line) => element("div", breakable(text(line)))),
    customdata && link(customdata, "Open this workload"),
  );
}

// `describe(width)` returns the traces and the layout. A point whose customdata is an address leads there.
function chart(describe) {
  const [legend, holder, readout] = [element("div.legend"), element("div.chart"), element("div.readout")];
  let isTouched = false;
  // The readout can appear under the finger, where the click that follows a tap would close it or follow its link.
  holder.addEventListener("touchend", (event) => event.cancelable && event.preventDefault(), { capture: true });
  readout.addEventListener("click", () => readout.replaceChildren());
  holder.addEventListener("pointerdown", (event) => (isTouched = event.pointerType !== "mouse"), { capture: true });
  holder.draw = () => {
    const { traces, xaxis, yaxis, ...layout } = describe(holder.clientWidth);
    legend.replaceChildren(...traces.filter((trace) => trace.name && trace.x.length).map(legendEntry));
    const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true };
    const theme = {
      height: 330,
      margin: { l: 8, r: 16, t: 8, b: 44 },
      font: { family: getComputedStyle(holder).fontFamily, size: 12, color: colour("faint") },
      paper_bgcolor: colour("card"),
      plot_bgcolor: colour("card"),
      hovermode: "closest",
      hoverlabel: {
        bgcolor: colour("ink"),
        bordercolor: colour("ink"),
        font: { color: colour("card") },
        align: "left",
      },
      showlegend: false,
      dragmode: false,
      xaxis: { ...axis, tickangle: 0, ...xaxis },
      yaxis: { ...axis, ...yaxis },
    };
    const hoverinfo = matchMedia("(hover: none)").matches ? "none" : "text";
    const withHover = traces.map(({ name, ...trace }) => ({
      hoverinfo: trace.hovertext ? hoverinfo : "skip",
      ...trace,
    }));
    Plotly.newPlot(holder, withHover, { ...theme, ...layout }, { displayModeBar: false });
    holder.on("plotly_click", ({ points: [point] }) => {
      if (isTouched) showTapped(readout, point);
      else if (point.customdata) location.hash = point.customdata;
    });
  };
  return element("div", legend, holder, readout);
}

// A logarithmic axis with round ticks over these values, written by `format`. A `short` axis has fewer ticks, and
// one `fromTick` reaches down to the tick below the least value.
function logAxis(title, values, format, { short = false, fromTick = false } = {}) {
  const [low, high] = [Math.min, Math.max].map((pick) => Math.log10(values.reduce((a, b) => pick(a, b))));
  const span = high - low;
  const steps =
    span > (short ? 1.2 : 3)
      ? [1]
      : span > 0.8
        ? [1, 2, 5]
        : short && span > 0.25
          ? [1, 1.5, 2, 3, 5, 7]
          : [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8];
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) tickvals.push(...steps.map((s) => s * 10 ** power));
  const margin = Math.max(0.06 * span, 0.08);
  const start = fromTick ? tickvals.map(Math.log10).findLast((tick) => tick <= low) - margin / 2 : low - margin;
  return titled(title, { type: "log", range: [start, high + margin], tickvals, ticktext: tickvals.map(format) });
}

function timeUnit(us) {
  return us >= 1e6 ? ["s", 1e6] : us >= 1e3 ? ["ms", 1e3] : ["µs", 1];
}

function timeTick(us) {
  const [name, size] = timeUnit(us);
  return `${formatRate(us / size)} ${name}`;
}

// Plotly does not wrap text, so a name is broken between its words or fields.
function wrapped(name, characters) {
  const lines = [""];
  for (const piece of name.match(new RegExp(`[^ ,]{1,${characters}}[ ,]*`, "g")) ?? []) {
    if (lines.at(-1) && (lines.at(-1) + piece).trimEnd().length > characters) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

// The layout for one horizontal bar a name, the first on top. Names that would crowd the bars stand above them.
function rowsLayout(names, width) {
  const yaxis = { range: [names.length - 0.5, -0.5], showgrid: false };
  const beside = names.map((name) => wrapped(name, Math.floor((0.5 * width) / CHARACTER_PIXELS)));
  const mostLines = Math.max(...beside.map((lines) => lines.length));
  if (mostLines <= (width < PHONE_PIXELS ? 1 : 2)) {
    const ticks = {
      tickvals: [...names.keys()],
      ticktext: beside.map((lines) => hoverLines(...lines)),
      ticklabelstandoff: 6,
    };
    const height = 52 + (20 + 6 * mostLines) * Math.max(names.length, 2);
    return { height, bargap: 0.3, yaxis: { ...yaxis, ...ticks } };
  }
  const labels = names.map((name) => wrapped(name, Math.floor((width - 24) / CHARACTER_PIXELS)));
  const rowPixels = 21 + 16 * Math.max(...labels.map((lines) => lines.length));
  const above = (lines, y) => ({
    text: hoverLines(...lines),
    align: "left",
    xref: "paper",
    x: 0,
    xanchor: "left",
    y,
    yanchor: "bottom",
    yshift: 6,
    showarrow: false,
    borderpad: 0,
    bgcolor: colour("card"),
  });
  return {
    height: 56 + rowPixels * names.length,
    bargap: 1 - 12 / rowPixels,
    annotations: labels.map(above),
    yaxis: { ...yaxis, range: [names.length - 0.7, -0.9], showticklabels: false },
  };
}

// Where every workload has the same dtype, the name can do without it.
function shortNames(searches) {
  const isShared = distinct(searches.map((search) => search.dtype).filter(Boolean)).length <= 1;
  return searches.map(({ name, dtype }) => (isShared ? name : `${name} ${dtype}`.trim()));
}

// Says what the sizes in short names are, such as "matmul m×n×k".
function sizesKey(searches) {
  const forms = distinct(searches.map((search) => contents.size_names[operatorOf(search)]).filter(Boolean));
  return forms.length > 0 && element("p.faint", `Sizes: ${forms.join("; ")}.`);
}

const barsShown = () => Math.max(Number(stateOf("bars")) || 0, BARS_AT_FIRST);
const moreBars = (left) => left > 0 && moreButton(left, () => changeView({ bars: barsShown() + ROWS_A_CLICK }));

function ratioTrace(name, { shade, symbol }, members, bargap) {
  const shape = symbol
    ? { mode: "markers", x: members.map((item) => item.ratio), marker: { color: colour(shade), symbol, size: 9 } }
    : {
        type: "bar",
        orientation: "h",
        base: 1,
        width: 1 - bargap,
        x: members.map((item) => item.ratio - 1),
        marker: { color: colour(shade) },
      };
  return {
    name,
    ...shape,
    y: members.map((item) => item.place),
    error_x: {
      array: members.map((item) => item.high - item.ratio),
      arrayminus: members.map((item) => item.ratio - item.low),
      visible: members.every((item) => item.low),
      color: colour(symbol ? shade : "ink"),
      thickness: 1,
      width: 2,
    },
    hovertext: members.map((item) => item.hover),
    customdata: members.map((item) => addressOf(item.search)),
  };
}

// A long chart's axis is out of sight, so each row ends with its value.
const valueLabel = ({ place, ratio, value = ratio }) => ({
  text: formatRatio(value),
  xref: "paper",
  x: 1,
  xanchor: "left",
  xshift: 4,
  y: place,
  showarrow: false,
});

const ratioTick = (ratio) => (ratio < 0.1 ? formatRatio(ratio) : `${formatRate(ratio)}×`);

// Named bars that grow from 1× both ways. An item has search, ratio, group and hover, and may have low and high,
// and a value to print in place of the ratio.
// `groups` gives each entry of the legend a shade, and a symbol if it is drawn as that in place of a bar.
// Of very many items, the chart starts with the highest and the lowest.
function ratioChart(unsorted, groups, title) {
  const half = barsShown() / 2;
  const items = unsorted
    .toSorted((a, b) => b.ratio - a.ratio)
    .filter((item, place) => place < half || place >= unsorted.length - half)
    .map((item, place) => ({ ...item, place }));
  const searches = items.map((item) => item.search);
  const extent = [1, ...items.flatMap((item) => (item.low > 0 ? [item.low, item.high] : [item.ratio]))];
  const parity = { type: "line", yref: "paper", y0: 0, y1: 1, x0: 1, x1: 1, line: { color: colour("ink"), width: 1 } };
  const left = unsorted.length - items.length;
  return [
    left > 0 && element("p.faint", `These are the ${half} highest and the ${half} lowest.`),
    chart((width) => {
      const layout = rowsLayout(shortNames(searches), width);
      const membersOf = (name) => items.filter((item) => item.group === name);
      return {
        traces: Object.entries(groups).map(([name, style]) => ratioTrace(name, style, membersOf(name), layout.bargap)),
        barmode: "overlay",
        hovermode: "y", // a short bar is hard to hit, so its whole row answers
        hoverdistance: 10,
        shapes: [parity],
        ...layout,
        margin: { l: 8, r: 56, t: 8, b: 44 },
        annotations: [...(layout.annotations ?? []), ...items.map(valueLabel)],
        xaxis: logAxis(title, extent, ratioTick, {
          short: width < 2 * PHONE_PIXELS,
          fromTick: true,
        }),
      };
    }),
    sizesKey(searches),
    moreBars(left),
  ];
}
