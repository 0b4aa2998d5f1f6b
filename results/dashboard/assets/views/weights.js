// Time against M, for each weight that was measured at several M.

const WEIGHTS_SHOWN = 6;

function weightsOf(rows) {
  const weights = [...groupBy(rows.filter((row) => row.time_us), "weight")];
  return weights.filter(([, members]) => groupBy(members, "m").size > 1).sort((a, b) => b[1].length - a[1].length);
}

VIEWS.push({ name: "weights", title: "Weights", ofRun: true, applies: ({ run }) => run && weightsOf(run.rows).length, show: showWeights });

const peerColour = (name) => (name === "torch" ? "torch" : name === "cuBLASLt" ? "cublaslt" : "other");

function showWeights({ run, rows }) {
  const weights = weightsOf(rows), count = Math.max(WEIGHTS_SHOWN, Number(chosen().get("rows")) || 0);
  if (!weights.length) return heading("No weight here was measured at several M");
  return [
    heading("Time against M, for each weight"),
    note("A weight is N×K. Above, time; below, our speed-up over torch.",
      span("key ours", "ours"), peersOf(run).map(({ name }) => span(`key ${peerColour(name)}`, name))),
    div("grid", weights.slice(0, count).map(([weight, members], index) => card(shape(weight), weightChart(`weight-${index}`, run, members)))),
    weights.length > count && note(link({ rows: count + 2 * WEIGHTS_SHOWN }, `Show more of the ${weights.length} weights`)),
  ];
}

function weightChart(id, run, members) {
  const rows = [...members].sort((a, b) => a.m - b.m), x = pluck(rows, "m");
  const line = (y, colour, width) =>
    ({ x, y, mode: "lines+markers", line: { color: theme(colour), width }, marker: { size: 2 * width + 1 }, ...hover(rows, aboutRow(run)) });
  const peers = peersOf(run).reverse().map(({ name, index }) => line(rows.map((row) => row.peers_us[index]), peerColour(name), 1.25));
  const gains = {
    ...line(pluck(rows, "over_torch"), "line", 1.5), yaxis: "y2",
    marker: { size: 7, color: rows.map((row) => theme({ win: "win", loss: "loss", even: "torch" }[tone(row.over_torch)])) },
  };
  const reach = Math.max(0.06, 1.35 * most(rows.map((row) => Math.abs((row.over_torch ?? 1) - 1))));
  const powers = Array.from({ length: 31 }, (_, power) => 2 ** power).filter((_, power) => x.at(-1) / x[0] < 100 || power % 2 === 0);
  return chart(id, [...peers, line(pluck(rows, "time_us"), "ours", 2), gains], {
    xaxis: axis("M", { type: "log", tickvals: x.length < 4 ? x : powers, tickformat: "d", anchor: "y2" }),
    yaxis: logAxis("µs", rows.flatMap((row) => [row.time_us, row.torch_us]), { domain: [0.36, 1] }),
    yaxis2: axis("", { domain: [0, 0.29], tickformat: ".2~f", ticksuffix: "×", nticks: 4, range: [Math.max(0, 1 - reach), 1 + reach] }),
    shapes: [level(1, "y2")],
  });
}
