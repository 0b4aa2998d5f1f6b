// One search's trials, and how it converged beside all the others.

const KNOBS_SHOWN = 9;

VIEWS.push({ name: "searches", title: "Searches", ofRun: false, applies: () => DATA.searches.length, show: showSearches });

function showSearches({ run }) {
  const searches = [...DATA.searches].sort((a, b) => inOrder(a.id, b.id)), wanted = chosen().get("search");
  const rowOf = (search) => run?.is_workload && run.gpu === search.gpu && run.rows.find((row) => row.problem === search.label && row.time_us);
  const search = searches.find(({ id }) => id === wanted) ?? searches.find(rowOf) ?? searches[0];
  const needed = searches.map(({ best_us }) => 1 + best_us.findIndex((best) => best && best <= 1.01 * best_us.at(-1)));
  const replays = searches.filter(({ replayed }) => replayed).length;
  return [
    wanted != null && wanted !== search.id && lacking("search", wanted),
    heading("How the searches converged"),
    note(sentences(
      `Coming within 1% of a search's final best took ${counted(Math.ceil(median(needed)), "trial")}, in the median of ${counted(searches.length, "search", "searches")}.`,
      "A search starts from the stored winners nearby.",
      DATA.shipped_traces && "These were shipped with the package.",
      replays > 0 && `${replays === searches.length ? "All" : replays} of them replayed recorded sweeps, and measured nothing on this machine.`)),
    div("controls",
      fillSelect(element("select", { id: "search", ariaLabel: "Search" }), searches.map(({ id }) => [id, shape(id)]), search.id, (id) => go({ search: id })),
      span("note", facts(
        counted(search.trials.length, "trial") + (search.space_size ? ` among ${whole(search.space_size)} configs` : ""),
        search.sampler, search.duration_s && `${search.duration_s.toFixed(1)} s`, search.gpu))),
    timingsCard(search, run, rowOf(search)),
    div("grid",
      card("This search", note("Each trial, and the best so far."), trialsChart(search)),
      card("All searches", note("How far the best so far is from the final best."), convergenceChart(searches, search)),
      card("Which knobs mattered", note("The variance in log time that each explains."), knobsChart(search))),
  ];
}

// The fastest trial beside the other figures that the page has for its problem, with why they differ.
function timingsCard(search, run, row) {
  const fastest = search.trials.find((trial) => trial.time_us && trial.time_us <= search.best_us.at(-1));
  const timings = [
    { ...fastest, source: "Fastest trial", how: search.replayed ? "looked up in a recorded sweep" : "one short burst", measured_at: search.measured_at },
    search.record && { ...search.record, source: "Tuned record", how: "the leaders' race, in full rounds" },
    row && { ...row, source: link({ ...NO_FILTERS, view: "problems", words: row.problem }, `Run ${run.label}`), how: "the benchmark's own race", measured_at: run.measured_at },
  ].filter(Boolean);
  return card("What it found",
    note(sentences(
      "A trial is timed once, and the least of many such times tends to be too low. So the leaders race again, and that winner is stored.",
      timings.some(({ config }) => config !== fastest.config) && "It need not be the fastest trial's config.",
      row && "A run is a separate timing, in another process, so even the same config's time differs.")),
    plainTable("timings", [
      { title: "Figure", field: "source", className: "name", show: (source) => source },
      { title: "Ours, µs", field: "time_us", show: micros },
      { title: "torch, µs", field: "torch_us", show: micros, wide: true },
      { title: "Timed by", field: "how", className: "minor wraps" },
      { title: "Config", field: "config", className: "config" },
      { title: "When, UTC", field: "measured_at", className: "minor", show: moment },
    ], timings));
}

function trialsChart(search) {
  const trials = search.trials.map((trial, index) => ({ ...trial, number: index + 1 }));
  const timed = trials.filter((trial) => trial.time_us), failed = trials.filter((trial) => !trial.time_us);
  const about = (trial) => [trial.config, trial.failure?.slice(0, 90) ?? `${micros(trial.time_us)} µs`, trial.predicted_us && `predicted ${micros(trial.predicted_us)} µs`];
  const times = [...pluck(timed, "time_us"), search.torch_us], top = most(times) * 1.05;
  return chart("trials-chart", [
    { x: pluck(timed, "number"), y: pluck(timed, "time_us"), mode: "markers", showlegend: false, marker: { color: theme("ours"), opacity: 0.4, size: 6 }, ...hover(timed, about) },
    { x: pluck(trials, "number"), y: search.best_us, name: "best", mode: "lines", line: { color: theme("ours"), width: 2, shape: "hv" }, hoverinfo: "skip" },
    { x: search.torch_us ? [1, trials.length] : [], y: [search.torch_us, search.torch_us], name: "torch", mode: "lines", line: { color: theme("torch"), width: 1.5, dash: "dot" }, hoverinfo: "skip" },
    { x: pluck(failed, "number"), y: failed.map(() => top), name: "failed", mode: "markers", marker: { color: theme("loss"), symbol: "x", size: 7 }, ...hover(failed, about) },
  ], { xaxis: axis("trial"), yaxis: logAxis("µs", times), showlegend: true });
}

function convergenceChart(searches, search) {
  const curves = searches.map(({ best_us }) => best_us.map((best) => best && best / best_us.at(-1) - 1)), own = searches.indexOf(search);
  // A search that has ended stays at its best, and one with no time yet is left out.
  const medians = Array.from({ length: most(pluck(curves, "length")) }, (_, index) => median(curves.map((curve) => (index < curve.length ? curve[index] : 0))));
  const line = (y, colour, width, name) => ({ x0: 1, y, name, showlegend: !!name, mode: "lines", line: { color: theme(colour), width, shape: "hv" }, hoverinfo: "skip" });
  const firsts = curves.map((curve) => known(curve)[0]), top = 1.1 * Math.max(0.02, quantile(firsts, 0.9), firsts[own]);
  return chart("convergence-chart", [
    ...curves.map((curve) => ({ ...line(curve, "torch", 1), opacity: 0.25 })),
    line(curves[own], "ours", 2, "this search"),
    line(medians, "ink", 2, "median"),
  ], { xaxis: axis("trial"), yaxis: axis("slower by", { tickformat: ".1~%", range: [-0.03 * top, top] }), showlegend: true });
}

function knobsChart(search) {
  const weight = (name) => DATA.knobs[name] + (search.knobs[name] ?? 0);
  const names = Object.keys(DATA.knobs).sort((a, b) => weight(b) - weight(a)).slice(0, KNOBS_SHOWN);
  const bars = (shares, name, colour) => ({
    type: "bar", orientation: "h", name, y: names, x: names.map((knob) => shares[knob] ?? 0), marker: { color: theme(colour) }, hoverinfo: "x+y",
  });
  if (!names.length) return note("There are too few trials to tell.");
  return chart("knobs-chart", [bars(search.knobs, "this search", "ours"), bars(DATA.knobs, "mean of all", "torch")], {
    xaxis: axis("", { tickformat: ".0%", rangemode: "tozero" }),
    yaxis: axis("", { autorange: "reversed", showgrid: false, ticksuffix: " ", dtick: 1 }),
    showlegend: true, bargap: 0.3,
  });
}
