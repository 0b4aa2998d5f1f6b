// A strip plot in a table's cell: a dot for each problem's speed-up, and a bar from 1 to their median.

const STRIP_LIMITS = [0.6, 1.5]; // dots beyond these widen the scale only if there are many

// A log scale for all the strips of a table.
function stripScale(speedups) {
  const values = [1, ...speedups];
  const from = Math.max(least(values), Math.min(STRIP_LIMITS[0], quantile(values, 0.15) / 1.2));
  const to = Math.min(most(values), Math.max(STRIP_LIMITS[1], quantile(values, 0.85) * 1.2));
  const low = Math.max(0.1, Math.floor(10 * Math.min(0.9, from)) / 10), high = Math.ceil(10 * Math.max(1.1, to)) / 10;
  const at = (value) => (100 * Math.log(Math.min(high, Math.max(low, value)) / low)) / Math.log(high / low);
  return { low, high, at };
}

function placed(node, left, width) {
  Object.assign(node.style, { left: `${left}%`, width: width == null ? "" : `${width}%` });
  return node;
}

function strip(scale, rows, peer) {
  const middle = median(speedups(rows, peer)) ?? 1;
  const [from, to] = [scale.at(Math.min(1, middle)), scale.at(Math.max(1, middle))];
  const dots = rows.filter((row) => speedup(row, peer)).map((row, index) => {
    const value = speedup(row, peer);
    const dot = span(`dot ${tone(value)} ${value < scale.low || value > scale.high ? "beyond" : ""}`);
    dot.title = `${shape(row.problem)}: ${ratio(value)}`;
    dot.style.marginTop = `${[0, -6, 6, -3, 3][index % 5]}px`; // so that equal values do not hide each other
    return placed(dot, scale.at(value));
  });
  return div("strip", placed(span("parity"), scale.at(1)), placed(span(`bar ${tone(middle)}`), from, to - from), dots);
}

// The low end is left unlabelled where its label would touch that of 1.
function stripAxis(scale) {
  const ticks = [scale.at(1) > 22 && scale.low, 1, scale.at(1) < 78 && scale.high].filter(Boolean);
  return div("strip", ticks.map((value) => placed(span("", `${value}×`), scale.at(value))));
}
