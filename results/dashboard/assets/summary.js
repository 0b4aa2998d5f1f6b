// The answer: how a run did against its peers, and where it lost.

const LOSSES_SHOWN = 10;
const STRIP_LIMITS = [0.6, 1.5]; // dots beyond these widen the scale only if there are many
const ERROR_LIMIT = 1.1; // of torch's

function against(value, peer) {
  if (tone(value) === "even") return [`level with ${peer}`];
  return [toned(value), value > 1 ? ` as fast as ${peer}` : ` the speed of ${peer}`];
}

function showHeadline(run) {
  const { over_torch, over_cublaslt } = run.overall;
  const claims = [[over_torch, "torch"], [over_cublaslt, "the best cuBLASLt"]].filter(([value]) => value != null);
  const words = claims.flatMap(([value, peer], index) => [index ? ", and " : "Tilewright is ", ...against(value, peer)]);
  $("headline").replaceChildren(...(words.length ? words : ["No problem of this run was raced against a peer"]));
  const source = DATA.shipped_runs ? "shipped with the package, not measured on this machine" : "";
  const [torch, cublaslt] = ["over_torch", "over_cublaslt"].map((field) => run.rows.filter((row) => row[field]).length);
  const fewer = torch && cublaslt && torch !== cublaslt ? ` (${whole(cublaslt)} for cuBLASLt)` : "";
  const facts = [run.label, run.gpu, claims.length && `geometric means over ${counted(torch || cublaslt, "problem")}${fewer}`];
  $("provenance").textContent = [...facts, source].filter(Boolean).join("  ·  ");
}

// An error that is not finite arrives as text.
function errorOverTorch({ error, torch_error }) {
  if (typeof error === "string") return Infinity;
  return error != null && torch_error > 0 ? error / torch_error : null;
}

function showTiles(run) {
  const tile = (title, figure, note) =>
    element("div", { className: "tile" }, span("note", title), element("b", {}, figure), span("note", note));
  const { overall } = run;
  const raced = run.rows.filter((row) => row.over_torch != null).sort((a, b) => a.over_torch - b.over_torch);
  const tiles = [];
  if (raced.length) {
    const [worst, best] = [raced[0], raced.at(-1)];
    const totals = `${duration(run.total_us)}, torch ${duration(run.torch_total_us)}`;
    const median = `median ${ratio(quantile(pluck(raced, "over_torch"), 0.5))}`;
    tiles.push(
      tile("No slower than torch", `${raced.length - overall.losses} of ${raced.length}`, median),
      tile("All calls added up", toned(run.torch_total_us / run.total_us), totals),
    );
    if (worst !== best) {
      tiles.push(tile("Best over torch", toned(best.over_torch), shape(best.problem)));
      tiles.push(tile("Worst over torch", toned(worst.over_torch), shape(worst.problem)));
    }
  }
  const errors = run.rows.map(errorOverTorch).filter((value) => value != null);
  if (errors.length) {
    const worst = errors.reduce((a, b) => Math.max(a, b));
    const figure = span(worst > ERROR_LIMIT ? "loss" : "", worst === Infinity ? "not finite" : ratio(worst));
    tiles.push(tile("Error over torch's", figure, `at worst, of ${whole(errors.length)} checked`));
  }
  for (const other of run.others) if (other.ratio) tiles.push(tile(`Over ${other.name}`, toned(other.ratio), "geometric mean"));
  if (overall.unsupported) tiles.push(tile("Unsupported", whole(overall.unsupported), "left out of every mean"));
  $("tiles").replaceChildren(...tiles);
}

// Speed-ups on a log scale that all the strips of a run share.
function stripScale(rows) {
  const values = [1, ...rows.flatMap((row) => [row.over_torch, row.over_cublaslt]).filter(Boolean)];
  const least = Math.max(quantile(values, 0), Math.min(STRIP_LIMITS[0], quantile(values, 0.15) / 1.2));
  const most = Math.min(quantile(values, 1), Math.max(STRIP_LIMITS[1], quantile(values, 0.85) * 1.2));
  const low = Math.max(0.1, Math.floor(10 * Math.min(0.9, least)) / 10), high = Math.ceil(10 * Math.max(1.1, most)) / 10;
  const at = (value) => (100 * Math.log(Math.min(high, Math.max(low, value)) / low)) / Math.log(high / low);
  return { low, high, at };
}

function placed(node, left, width) {
  Object.assign(node.style, { left: `${left}%`, width: width == null ? "" : `${width}%` });
  return node;
}

function strip(scale, mean, rows, field) {
  const marks = [placed(span("parity"), scale.at(1))];
  if (mean != null) {
    const [from, to] = [scale.at(Math.min(1, mean)), scale.at(Math.max(1, mean))];
    marks.push(placed(span(`bar ${tone(mean)}`), from, to - from));
  }
  rows.filter((row) => row[field] != null).forEach((row, index) => {
    const value = row[field];
    const dot = span(`dot ${tone(value)} ${value < scale.low || value > scale.high ? "beyond" : ""}`);
    dot.title = `${shape(row.problem)}: ${ratio(value)}`;
    dot.style.marginTop = `${[0, -6, 6, -3, 3][index % 5]}px`; // so that equal values do not hide each other
    marks.push(placed(dot, scale.at(value)));
  });
  return element("div", { className: "strip" }, ...marks);
}

function showGroups(run) {
  const scale = stripScale(run.rows), members = groupBy(run.rows, "group");
  const peer = (title, field) => [
    { title, field, show: (mean) => span("mean", toned(mean)) },
    { title: "", field, className: "spread", show: (mean, { group }) => strip(scale, mean, members.get(group), field) },
  ];
  const name = (count, { group, unsupported }) =>
    span("", groupName(group), span("count", whole(count)), unsupported ? element("small", { className: "minor" }, `${unsupported} unsupported`) : "");
  const columns = filled([
    { title: "Group", field: "problems", className: "", show: name },
    ...peer("torch", "over_torch"),
    ...peer("cuBLASLt", "over_cublaslt"),
    { title: "torch, no PDL", field: "no_pdl_over_torch", show: toned },
  ], run.groups);
  plainTable($("groups"), columns, run.groups);
  $("pdl-note").hidden = run.overall.no_pdl_over_torch == null;
  const ticks = () => [scale.low, 1, scale.high].map((value) => placed(span("", `${value}×`), scale.at(value)));
  const axis = ({ className = "" }) =>
    element("td", { className }, className ? element("div", { className: "strip" }, ...ticks()) : "");
  $("groups").append(element("tfoot", {}, element("tr", {}, ...columns.map(axis))));
}

function showLosses(run) {
  const losses = run.rows.filter((row) => worstRatio(row) < 1).sort((a, b) => worstRatio(a) - worstRatio(b));
  const slight = losses.filter((row) => worstRatio(row) > 0.99).length;
  const none = run.rows.some((row) => worstRatio(row) < Infinity) ? "No peer is faster on any problem" : "No peer was raced";
  $("losses-note").replaceChildren(
    losses.length ? `A peer is faster on ${counted(losses.length, "problem")}` : none,
    slight ? `, ${slight} of them by under 1%.` : ".",
    losses.length > LOSSES_SHOWN ? ` These are the worst ${LOSSES_SHOWN}.` : "",
  );
  const columns = [
    { title: "Problem", field: "problem", className: "", show: shape },
    { title: "torch", field: "over_torch", show: toned },
    { title: "cuBLASLt", field: "over_cublaslt", show: toned },
  ];
  plainTable($("losses"), filled(columns, losses), losses.slice(0, LOSSES_SHOWN));
}
