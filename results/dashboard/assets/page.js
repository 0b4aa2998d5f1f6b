// Fills each section from the data, and wires up the controls.

const DATA = JSON.parse($("data").textContent);
const WEIGHTS_SHOWN = 6;

const runName = (run) => `${run.label} · ${moment(run.measured_at)}`;

// A section with nothing to say stays hidden. Charts are drawn once it shows, so that they know their size.
function section(id, hasContent, show) {
  $(id).hidden = !hasContent;
  if (hasContent) show();
  const links = [...document.querySelectorAll("section:not([hidden])")];
  $("contents").replaceChildren(...links.map((shown) => element("a", { href: `#${shown.id}` }, shown.dataset.name)));
}

function showRun(run) {
  const timed = run.rows.filter((row) => row.time_us);
  const working = timed.filter((row) => row.tflops);
  const weights = [...groupBy(timed, "weight")].filter(([, rows]) => groupBy(rows, "m").size > 1);
  section("answer", true, () => [showHeadline, showTiles, showGroups, showLosses].forEach((show) => show(run)));
  section("roofline", working.length, () => showRoofline(run, working));
  section("weights", weights.length, () => showWeights(weights.sort((a, b) => b[1].length - a[1].length), WEIGHTS_SHOWN));
  $("cublaslt-key").hidden = run.overall.over_cublaslt == null;
  section("problems", run.rows.length, () => showProblems(run));
  section("comparison", run.baselines.length, () =>
    fillSelect($("baseline"), run.baselines.map((baseline) => `Against ${runName(DATA.runs[baseline.run])}`), (index) => showComparison(run, run.baselines[index])));
  const versions = Object.entries(run.versions).map((pair) => pair.join(" "));
  $("method").replaceChildren(element("p", {}, run.method), element("p", {}, [run.gpu, run.measured_at, ...versions].join(" · ")));
}

function showRoofline(run, rows) {
  $("roofline-note").textContent = run.roofs.length
    ? "The roof is the datasheet's memory bandwidth and arithmetic rate. Bytes count every operand once."
    : "This card's datasheet limits are not known here, so no roof is drawn. Bytes count every operand once.";
  drawRoofline(run, rows);
}

function showWeights(weights, count) {
  const charts = weights.slice(0, count).map(([weight, rows]) => ({ weight, rows, chart: element("div", { className: "chart" }) }));
  $("weight-charts").querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  $("weight-charts").replaceChildren(
    ...charts.map(({ weight, chart }) => element("div", { className: "card" }, element("h3", {}, shape(weight)), chart)));
  for (const { chart, rows } of charts) drawWeight(chart, rows.sort((a, b) => a.m - b.m));
  Object.assign($("more-weights"), {
    hidden: weights.length <= count,
    textContent: `Show more of the ${weights.length} weights`,
    onclick: () => showWeights(weights, count + 2 * WEIGHTS_SHOWN),
  });
}

function showProblems(run) {
  const anyRepeats = run.rows.some((row) => row.count !== 1);
  const rows = run.rows.map((row) => ({
    ...row,
    ...Object.fromEntries(Object.entries(row.others_us).map(([name, time]) => [`other ${name}`, time])),
    count: anyRepeats ? row.count : null,
    config: row.unsupported ? `unsupported: ${row.unsupported}` : row.config,
    noise: row.noise || null,
  }));
  const show = sortableTable($("table"), [
    { title: "Problem", field: "problem", className: "", show: shape },
    { title: "Group", field: "group", className: "minor" },
    { title: "Calls", field: "count", show: whole },
    { title: "Ours", field: "time_us", show: micros },
    { title: "torch", field: "torch_us", show: micros },
    { title: "cuBLASLt", field: "cublaslt_us", show: micros },
    ...run.others.map(({ name }) => ({ title: name, field: `other ${name}`, show: micros })),
    { title: "Over torch", field: "over_torch", show: toned },
    { title: "Over cuBLASLt", field: "over_cublaslt", show: toned },
    { title: "TFLOP/s", field: "tflops", show: blankOr((value) => value.toFixed(value < 10 ? 1 : 0)) },
    { title: "Config", field: "config", className: "config" },
    { title: "Origin", field: "origin", className: "minor" },
    { title: "No PDL", field: "no_pdl_us", show: micros },
    { title: "Noise", field: "noise", show: percent },
    { title: "Error", field: "error", show: scientific },
    { title: "torch's error", field: "torch_error", show: scientific },
  ], rows);

  function filter() {
    const words = $("filter").value.toLowerCase().replaceAll("×", "x").split(/\s+/);
    const group = run.groups[$("group").selectedIndex - 1]?.group;
    const matches = (row) => words.every((word) => [row.problem, row.group, row.config, row.origin].join(" ").toLowerCase().includes(word));
    const kept = rows.filter((row) => matches(row) && row.group === (group ?? row.group) && (!$("only-losses").checked || worstRatio(row) < 1));
    show(kept);
    $("shown").textContent = `${whole(kept.length)} of ${counted(rows.length, "problem")}`;
  }
  $("filter").oninput = $("only-losses").onchange = filter;
  fillSelect($("group"), ["All groups", ...run.groups.map(({ group }) => groupName(group))], filter);
}

function showComparison(run, baseline) {
  const changed = [...baseline.groups, ...baseline.problems].filter((change) => change.verdict !== "same");
  const regressions = changed.filter((change) => change.regression).length;
  const other = DATA.runs[baseline.run];
  $("verdict").replaceChildren(
    span(regressions ? "loss" : "win", regressions ? counted(regressions, "regression") : "No regressions"),
    ` and ${counted(changed.length - regressions, "improvement")}, on ${counted(baseline.problems.length, "shared problem")}`,
    other.gpu === run.gpu ? "" : `; that run was on another card, ${other.gpu}`,
    other.method === run.method ? "" : "; that run was timed in another way",
  );
  drawChanges(baseline.problems);
  $("changes-card").hidden = !changed.length;
  sortableTable($("changes"), [
    { title: "Problem", field: "problem", className: "", show: shape },
    { title: "Group", field: "group", className: "minor" },
    { title: "Verdict", field: "verdict", className: "", show: (verdict, change) => span(change.regression ? "loss" : "win", verdict) },
    { title: "Before, µs", field: "old_us", show: micros },
    { title: "Now, µs", field: "new_us", show: micros },
    { title: "Change", field: "slowdown", show: blankOr((slowdown) => signed(slowdown - 1)) },
    { title: "Tolerance", field: "tolerance", show: percent },
  ], changed.sort((a, b) => b.regression - a.regression || (b.slowdown ?? 0) - (a.slowdown ?? 0)));
}

function showSearches(searches) {
  const needed = searches.map(({ best_us }) => 1 + best_us.findIndex((best) => best && best <= 1.01 * best_us.at(-1)));
  const replays = searches.filter((search) => search.replayed).length;
  $("searches-note").textContent = [
    `Coming within 1% of a search's final best took ${counted(Math.ceil(quantile(needed, 0.5)), "trial")}, in the median of ${counted(searches.length, "search", "searches")}.`,
    DATA.shipped_traces ? "These were shipped with the package." : "",
    replays ? `${replays === searches.length ? "All" : replays} of them replayed recorded sweeps, and measured nothing on this machine.` : "",
  ].join(" ");
  const sorted = [...searches].sort((a, b) => a.label.localeCompare(b.label, "en", { numeric: true }));
  fillSelect($("search"), sorted.map((search) => shape(search.label) + (search.replayed ? " (replayed)" : "")), (index) => {
    const search = sorted[index], best = search.trials.find((trial) => trial.time_us && trial.time_us <= search.best_us.at(-1));
    $("search-note").textContent = [
      counted(search.trials.length, "trial") + (search.space_size ? ` among ${whole(search.space_size)} configs` : ""),
      search.sampler,
      search.duration_s && `${search.duration_s.toFixed(1)} s`,
      search.gpu,
      `fastest: ${best.config}`,
    ].filter(Boolean).join(" · ");
    drawTrials(search);
    drawConvergence(searches, search);
    drawKnobs(search, DATA.knobs);
  });
}

function showRuns(runs) {
  function choose(index) {
    $("run").selectedIndex = index;
    showRun(runs[index]);
    scrollTo(0, 0);
  }
  const link = (label, { index }) => element("button", { className: "link", onclick: () => choose(index) }, label);
  sortableTable($("runs-table"), [
    { title: "Run", field: "label", className: "", show: link },
    { title: "Card", field: "gpu", className: "minor" },
    { title: "Measured, UTC", field: "measured_at", className: "minor", show: moment },
    { title: "Problems", field: "problems", show: whole },
    { title: "Over torch", field: "over_torch", show: toned },
    { title: "Over cuBLASLt", field: "over_cublaslt", show: toned },
    { title: "Worst over torch", field: "worst_over_torch", show: toned },
    { title: "Losses to torch", field: "losses", show: whole },
  ], runs.map((run, index) => ({ ...run, ...run.overall, index })));
}

function showHost(timings) {
  sortableTable($("host-table"), [
    { title: "Benchmark", field: "name", className: "" },
    { title: "File", field: "source", className: "minor" },
    { title: "Median", field: "median_us", show: micros },
    { title: "Least", field: "min_us", show: micros },
    { title: "Interquartile range", field: "iqr_us", show: micros },
    { title: "Rounds", field: "rounds", show: whole },
  ], timings);
}

function showPage() {
  $("run").hidden = !DATA.runs.length;
  if (DATA.runs.length) fillSelect($("run"), DATA.runs.map(runName), (index) => showRun(DATA.runs[index]));
  section("no-runs", !DATA.runs.length, () => {});
  section("runs", DATA.runs.length > 1, () => showRuns(DATA.runs));
  section("searches", DATA.searches.length, () => showSearches(DATA.searches));
  section("host", DATA.host.length, () => showHost(DATA.host));
}

matchMedia("(prefers-color-scheme: dark)").onchange = showPage; // charts hold their colours by value
showPage();
