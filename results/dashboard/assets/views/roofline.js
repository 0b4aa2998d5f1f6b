// Each problem against the limits of the card.

const GROUP_COLOURS = ["#1f77e0", "#e08a1e", "#12a085", "#c9489b", "#7d5ce0", "#4fb3d9", "#9a8a22", "#d1554a"];

const working = (rows) => rows.filter((row) => row.tflops);

VIEWS.push({ name: "roofline", title: "Roofline", ofRun: true, applies: ({ run }) => run && working(run.rows).length, show: showRoofline });

function showRoofline({ run, rows: all }) {
  const rows = working(all), roofed = rows.filter((row) => row.roof);
  if (!rows.length) return heading("No problem here has a time");
  const order = [...groupBy(run.rows, "group").keys()]; // a group keeps its colour under any filter
  const dots = (group, members) => ({
    mode: "markers", name: groupLabel(group), ...hover(members, aboutRow(run)),
    marker: { size: 9, opacity: 0.85, color: GROUP_COLOURS[order.indexOf(group) % GROUP_COLOURS.length], line: { color: theme("card"), width: 1 } },
  });
  return [
    heading("How close to the card's limits"),
    note(sentences(
      roofed.length ? "The roof is the datasheet's memory bandwidth and arithmetic rate." : "This card's datasheet limits are not known here, so no roof is drawn.",
      "Bytes count every operand once, but for the weights of groups with no rows.")),
    div("split", card("", rooflineChart(rows, dots)), roofed.length > 0 && card("Share of the roofline", shareChart(roofed, dots))),
  ];
}

function rooflineChart(rows, dots) {
  const roofs = [...groupBy(known(pluck(rows, "roof")), "tflops").values()].map(([roof]) => roof);
  const intensities = [...pluck(rows, "intensity"), ...roofs.map((roof) => roof.tflops / roof.tb_s)];
  const [left, right] = [least(intensities) / 1.5, most(intensities) * 2];
  const lines = roofs.map(({ tflops, tb_s }) => ({
    x: [left, tflops / tb_s, right], y: [left * tb_s, tflops, tflops],
    mode: "lines", line: { color: theme("ink"), width: 1.25 }, hoverinfo: "skip", showlegend: false,
  }));
  const points = [...groupBy(rows, "group")].map(([group, members]) => ({ x: pluck(members, "intensity"), y: pluck(members, "tflops"), ...dots(group, members) }));
  const rates = [...pluck(rows, "tflops"), ...pluck(roofs, "tflops")];
  const xaxis = logAxis("FLOP per byte", [left / 1.2, right * 1.2]), yaxis = logAxis("TFLOP/s", [least(rates) / 2, most(rates) * 2]);
  const label = (x, y, text) => ({ x: Math.log10(x), y: Math.log10(y), text, xanchor: "right", yanchor: "bottom", showarrow: false });
  const annotations = roofs.map(({ tflops }) => label(right, tflops * 1.03, `${whole(tflops)} TFLOP/s`));
  if (roofs.length) {
    const { tflops, tb_s } = roofs[0], middle = Math.sqrt((left * tflops) / tb_s);
    annotations.push(label(middle, middle * tb_s, `${tb_s} TB/s`));
  }
  return chart("roofline-chart", [...lines, ...points], { xaxis, yaxis, showlegend: true, annotations }, "tall");
}

function shareChart(rows, dots) {
  const groups = groupBy(rows, "group");
  const traces = [...groups].map(([group, members], index) =>
    ({ x: pluck(members, "of_roof"), y: members.map((_, place) => index + jitter(place)), ...dots(group, members) }));
  return chart("share-chart", traces, {
    xaxis: axis("the least possible time over ours", { tickformat: ".0%", range: [0, Math.max(1, most(pluck(rows, "of_roof"))) + 0.04] }),
    yaxis: groupAxis([...groups.keys()]),
  }, "tall");
}
