// Every chart, drawn with plotly.

const GROUP_COLOURS = ["#1f77e0", "#e08a1e", "#12a085", "#c9489b", "#7d5ce0", "#4fb3d9", "#9a8a22", "#d1554a"];
const KNOBS_SHOWN = 9;

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// plotly reads tags and entities in its labels.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const hover = (rows, lines) => ({ hoverinfo: "text", hovertext: rows.map((row, index) => lines(row, index).filter(Boolean).map(inert).join("<br>")) });
const level = (y, yref = "y", dash = "solid") =>
  ({ type: "line", xref: "paper", x0: 0, x1: 1, yref, y0: y, y1: y, line: { color: theme("torch"), width: 1, dash } });

function axis(title, more = {}) {
  return { title: { text: title, standoff: 8 }, gridcolor: theme("faint"), zeroline: false, automargin: true, ...more };
}

// Ticks are written in full: plotly's own log axes label 200 as "2".
function logAxis(title, values, more = {}) {
  const [low, high] = [0, 1].map((share) => Math.log10(quantile(values.filter((value) => value > 0), share)));
  const decades = high - low, steps = decades > 2.5 ? [1] : decades > 0.9 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 7];
  if (!(decades > 0.4)) return axis(title, more);
  const tickvals = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) tickvals.push(...steps.map((step) => step * 10 ** power));
  return axis(title, { type: "log", tickvals, ticktext: tickvals.map((value) => value.toLocaleString("en")), ...more });
}

function draw(target, traces, layout) {
  const common = {
    margin: { l: 8, r: 12, t: 10, b: 8 },
    font: { family: theme("font"), size: 12, color: theme("muted") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "closest",
    hoverlabel: { bgcolor: theme("card"), bordercolor: theme("line"), font: { color: theme("ink") }, align: "left" },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  Plotly.newPlot(target, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

const aboutRow = (row) => [
  shape(row.problem),
  `${micros(row.time_us)} µs, ${row.tflops.toPrecision(3)} TFLOP/s`,
  row.of_roof && `${percent(row.of_roof)} of the limit`,
  row.over_torch && `${ratio(row.over_torch)} over torch (${micros(row.torch_us)} µs)`,
  row.over_cublaslt && `${ratio(row.over_cublaslt)} over cuBLASLt (${micros(row.cublaslt_us)} µs)`,
  row.config,
];

function drawRoofline(run, rows) {
  const groups = [...groupBy(rows, "group")];
  const marker = (index) => ({ size: 9, opacity: 0.85, color: GROUP_COLOURS[index % GROUP_COLOURS.length], line: { color: theme("card"), width: 1 } });
  const intensities = [...pluck(rows, "intensity"), ...run.roofs.map((roof) => roof.tflops / roof.tb_s)];
  const [left, right] = [quantile(intensities, 0) / 1.5, quantile(intensities, 1) * 1.5];
  const roofs = run.roofs.map(({ tflops, tb_s }) => ({
    x: [left, tflops / tb_s, right], y: [left * tb_s, tflops, tflops],
    mode: "lines", line: { color: theme("ink"), width: 1.25 }, hoverinfo: "skip", showlegend: false,
  }));
  const points = groups.map(([group, members], index) => ({
    x: pluck(members, "intensity"), y: pluck(members, "tflops"),
    mode: "markers", name: inert(groupName(group)), marker: marker(index), ...hover(members, aboutRow),
  }));
  const label = (x, y, text, xanchor) => ({ x: Math.log10(x), y: Math.log10(y), text, xanchor, yanchor: "bottom", showarrow: false });
  const annotations = [...groupBy(run.roofs, "tflops")].map(([tflops, alike]) =>
    label(right, tflops * 1.05, `${pluck(alike, "name").join(", ")}: ${whole(tflops)} TFLOP/s`, "right"));
  if (run.roofs.length) {
    const { tflops, tb_s } = run.roofs[0], middle = Math.sqrt((left * tflops) / tb_s);
    annotations.push(label(middle, middle * tb_s, `${tb_s} TB/s`, "right"));
  }
  const rates = [...pluck(rows, "tflops"), ...pluck(run.roofs, "tflops")];
  $("share-card").hidden = !run.roofs.length;
  draw("roofline-chart", [...roofs, ...points], {
    xaxis: logAxis("FLOP per byte", [left / 1.2, right * 1.2]),
    yaxis: logAxis("TFLOP/s", [quantile(rates, 0) / 2, quantile(rates, 1) * 2]),
    showlegend: true, annotations,
  });
  if (!run.roofs.length) return;
  const shares = groups.map(([, members], index) => ({
    x: pluck(members, "of_roof"), y: members.map((_, place) => index + [0, -0.12, 0.12][place % 3]),
    mode: "markers", marker: marker(index), ...hover(members, aboutRow),
  }));
  const names = { tickvals: groups.map((_, index) => index), ticktext: groups.map(([group]) => inert(groupName(group).slice(0, 20))) };
  draw("share-chart", shares, {
    xaxis: axis("the least possible time over ours", { tickformat: ".0%", range: [0, Math.max(1, quantile(pluck(rows, "of_roof"), 1)) + 0.04] }),
    yaxis: axis("", { ...names, range: [groups.length - 0.5, -0.5] }),
  });
}

function drawWeight(target, rows) {
  const x = pluck(rows, "m");
  const line = (field, colour, width) =>
    ({ x, y: pluck(rows, field), mode: "lines+markers", line: { color: theme(colour), width }, marker: { size: 2 * width + 1 }, ...hover(rows, aboutRow) });
  const speedups = {
    ...line("over_torch", "line", 1.5), yaxis: "y2",
    marker: { size: 7, color: rows.map((row) => theme({ win: "win", loss: "loss", even: "torch" }[tone(row.over_torch)])) },
  };
  const ratios = rows.map((row) => row.over_torch ?? 1), reach = Math.max(0.06, 1.35 * quantile(ratios.map((value) => Math.abs(value - 1)), 1));
  const powers = Array.from({ length: 31 }, (_, power) => 2 ** power).filter((_, power) => x.at(-1) / x[0] < 100 || power % 2 === 0);
  draw(target, [line("cublaslt_us", "cublaslt", 1.25), line("torch_us", "torch", 1.25), line("time_us", "ours", 2), speedups], {
    xaxis: axis("M", { type: "log", tickvals: x.length < 4 ? x : powers, tickformat: "d", anchor: "y2" }),
    yaxis: logAxis("µs", rows.flatMap((row) => [row.time_us, row.torch_us]), { domain: [0.36, 1] }),
    yaxis2: axis("", { domain: [0, 0.29], tickformat: ".2~f", ticksuffix: "×", nticks: 4, range: [Math.max(0, 1 - reach), 1 + reach] }),
    shapes: [level(1, "y2")],
  });
}

function drawTrials(search) {
  const trials = search.trials.map((trial, index) => ({ ...trial, number: index + 1 }));
  const timed = trials.filter((trial) => trial.time_us), failed = trials.filter((trial) => !trial.time_us);
  const about = (trial) => [trial.config, trial.failure?.slice(0, 90) ?? `${micros(trial.time_us)} µs`, trial.predicted_us && `predicted ${micros(trial.predicted_us)} µs`];
  const times = [...pluck(timed, "time_us"), search.torch_us ?? timed[0].time_us], top = quantile(times, 1) * 1.05;
  draw("trials-chart", [
    { x: pluck(timed, "number"), y: pluck(timed, "time_us"), mode: "markers", showlegend: false, marker: { color: theme("ours"), opacity: 0.4, size: 6 }, ...hover(timed, about) },
    { x: pluck(trials, "number"), y: search.best_us, name: "best", mode: "lines", line: { color: theme("ours"), width: 2, shape: "hv" }, hoverinfo: "skip" },
    { x: search.torch_us ? [1, trials.length] : [], y: [search.torch_us, search.torch_us], name: "torch", mode: "lines", line: { color: theme("torch"), width: 1.5, dash: "dot" }, hoverinfo: "skip" },
    { x: pluck(failed, "number"), y: failed.map(() => top), name: "failed", mode: "markers", marker: { color: theme("loss"), symbol: "x", size: 7 }, ...hover(failed, about) },
  ], { xaxis: axis("trial"), yaxis: logAxis("µs", times), showlegend: true });
}

function drawConvergence(searches, chosen) {
  const gaps = (search) => search.best_us.map((best) => best && best / search.best_us.at(-1) - 1);
  const curves = searches.map(gaps), longest = quantile(pluck(curves, "length"), 1);
  // A search that has ended stays at its best, and one with no time yet is left out.
  const median = Array.from({ length: longest }, (_, index) =>
    quantile(curves.map((curve) => (index < curve.length ? curve[index] : 0)).filter((gap) => gap != null), 0.5));
  const line = (y, color, width, name) => ({ x0: 1, y, name, showlegend: !!name, mode: "lines", line: { color, width, shape: "hv" }, hoverinfo: "skip" });
  const firsts = curves.map((curve) => curve.find((gap) => gap != null));
  const top = 1.1 * Math.max(0.02, quantile(firsts, 0.9), firsts[searches.indexOf(chosen)]);
  draw("convergence-chart", [
    ...curves.map((curve) => ({ ...line(curve, theme("torch"), 1), opacity: 0.25 })),
    line(gaps(chosen), theme("ours"), 2, "this search"),
    line(median, theme("ink"), 2, "median"),
  ], { xaxis: axis("trial"), yaxis: axis("slower by", { tickformat: ".1~%", range: [-0.03 * top, top] }), showlegend: true });
}

function drawKnobs(search, means) {
  const weight = (name) => means[name] + (search.knobs[name] ?? 0);
  const names = Object.keys(means).sort((a, b) => weight(b) - weight(a)).slice(0, KNOBS_SHOWN);
  const bars = (shares, name, colour) => ({
    type: "bar", orientation: "h", name, y: names, x: names.map((knob) => shares[knob] ?? 0), marker: { color: theme(colour) }, hoverinfo: "x+y",
  });
  const tooFew = { text: "Too few trials to tell", xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false };
  draw("knobs-chart", [bars(search.knobs, "this search", "ours"), bars(means, "mean of all", "torch")], {
    xaxis: axis("", { tickformat: ".0%", rangemode: "tozero", visible: names.length > 0 }),
    yaxis: axis("", { autorange: "reversed", showgrid: false, ticksuffix: " ", dtick: 1, visible: names.length > 0 }),
    showlegend: true, bargap: 0.3, annotations: names.length ? [] : [tooFew],
  });
}

function drawChanges(changes) {
  const timed = [...groupBy(changes.filter((change) => change.slowdown), "group").values()].flat();
  const colour = ({ verdict }) => theme({ slower: "loss", faster: "win" }[verdict] ?? "torch");
  const band = (bound, fill) => ({
    x: timed.flatMap((_, index) => [index - 0.5, index + 0.5]), y: timed.flatMap((change) => Array(2).fill(bound(1 + change.tolerance) - 1)),
    mode: "lines", line: { width: 0 }, fill, fillcolor: "rgba(136,145,160,0.14)", hoverinfo: "skip",
  });
  const about = (change) => [shape(change.problem), `${micros(change.old_us)} to ${micros(change.new_us)} µs (${signed(change.slowdown - 1)})`, change.verdict];
  const groups = [...groupBy(timed, "group")];
  draw("changes-chart", [
    band((limit) => 1 / limit, "none"), band((limit) => limit, "tonexty"),
    { y: timed.map((change) => change.slowdown - 1), mode: "markers", marker: { size: 8, color: timed.map(colour) }, ...hover(timed, about) },
  ], {
    xaxis: axis("problems by group; the band is the noise", {
      showgrid: false,
      range: [-0.5, timed.length - 0.5],
      tickvals: groups.map(([, members]) => timed.indexOf(members[0]) + (members.length - 1) / 2),
      ticktext: groups.map(([group]) => inert(groupName(group).slice(0, 20))),
    }),
    yaxis: axis("change in our time", { tickformat: ".1~%" }),
    shapes: [level(0), ...groups.slice(1).map(([, members]) => {
      const x = timed.indexOf(members[0]) - 0.5;
      return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: theme("line"), width: 1 } };
    })],
  });
}
