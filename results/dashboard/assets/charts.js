// What the charts have in common. They are drawn with plotly.

const undrawn = new Map();

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// plotly reads tags and entities in its labels.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const groupLabel = (group) => inert(groupName(group).slice(0, 20));
const hover = (rows, lines) => ({ hoverinfo: "text", hovertext: rows.map((row) => lines(row).filter(Boolean).map(inert).join("<br>")) });
const level = (y, yref = "y") => ({ type: "line", xref: "paper", x0: 0, x1: 1, yref, y0: y, y1: y, line: { color: theme("torch"), width: 1 } });

function axis(title, more = {}) {
  return { title: { text: title, standoff: 8 }, gridcolor: theme("line"), zeroline: false, automargin: true, ...more };
}

// Ticks are written in full: plotly's own log axes label 200 as "2".
function logAxis(title, values, more = {}) {
  const [low, high] = [least, most].map((end) => Math.log10(end(values.filter((value) => value > 0))));
  const decades = high - low, steps = decades > 2.5 ? [1] : decades > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  if (!(decades > 0.4)) return axis(title, more);
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) tickvals.push(...steps.map((step) => step * 10 ** power));
  return axis(title, { type: "log", tickvals, ticktext: tickvals.map((value) => value.toLocaleString("en")), ...more });
}

// A row of dots for each group, down the y axis.
const groupAxis = (groups) =>
  axis("", { tickvals: groups.map((_, index) => index), ticktext: groups.map(groupLabel), range: [groups.length - 0.5, -0.5], ticksuffix: " " });
const jitter = (place) => [0, -0.14, 0.14][place % 3]; // so that equal values do not hide each other

// It is drawn by `drawCharts`, once it is on the page and knows its size.
function chart(id, traces, layout, className = "") {
  const node = element("div", { id, className: `chart ${className}` });
  undrawn.set(node, { traces, layout });
  return node;
}

// Running plotly's script takes most of the page's loading time, so it waits for the first chart.
const startPlotly = () => $("plotly")?.replaceWith(element("script", { textContent: $("plotly").textContent }));

function drawCharts() {
  if (undrawn.size) startPlotly();
  const common = {
    margin: { l: 8, r: 12, t: 10, b: 8 },
    font: { family: theme("font"), size: 12, color: theme("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "closest",
    hoverlabel: { bgcolor: theme("card"), bordercolor: theme("line"), font: { color: theme("ink") }, align: "left" },
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom", // a finger's drag must scroll the page
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  for (const [node, { traces, layout }] of undrawn) {
    Plotly.newPlot(node, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
  }
  undrawn.clear();
}

const eraseCharts = () => document.querySelectorAll(".chart").forEach((node) => Plotly.purge(node));

const aboutRow = (run) => (row) => [
  shape(row.problem),
  `${micros(row.time_us)} µs, ${row.tflops.toPrecision(row.tflops < 1000 ? 3 : 4)} TFLOP/s`,
  row.of_roof && `${percent(row.of_roof)} of the roofline`,
  ...peersOf(run).map(({ name, index }) => speedup(row, index) && `${ratio(speedup(row, index))} over ${name} (${micros(row.peers_us[index])} µs)`),
  row.config,
];
