// Where a workload's time goes: each problem's calls added up, under torch and under ours.

VIEWS.push({ name: "step", title: "Step time", ofRun: true, applies: ({ run }) => run?.is_workload, show: showStep });

// Torch runs what has no kernel of ours. The totals are of the problems that have a time on both sides.
function stepOf(rows) {
  const parts = rows.filter((row) => row.time_us ?? row.torch_us).map((row) => ({
    ...row,
    ours_total_us: row.count * (row.time_us ?? row.torch_us),
    torch_total_us: row.torch_us && row.count * row.torch_us,
    saving_us: row.target.time_us && row.count * (row.time_us - row.target.time_us),
    above_roof_us: row.of_roof && row.count * row.time_us * (1 - row.of_roof),
  })).sort((a, b) => b.ours_total_us - a.ours_total_us);
  const raced = parts.filter((part) => part.torch_us), total = (field) => sum(pluck(raced.length ? raced : parts, field));
  return {
    parts, left_out: rows.length - (raced.length || parts.length),
    ours_us: total("ours_total_us"), torch_us: total("torch_total_us"), saving_us: total("saving_us"), above_roof_us: total("above_roof_us"),
  };
}

function stepColumns({ parts }) {
  const longest = most(parts.flatMap((part) => [part.ours_total_us, part.torch_total_us])), { unit, write } = unitFor(longest);
  const bar = (className, from, width) => placed(span(className), (100 * from) / longest, (100 * width) / longest);
  const bars = (_, part) => div("bars",
    bar("torch", 0, part.torch_total_us ?? 0), bar("ours", 0, part.ours_total_us), bar("saving", part.ours_total_us - part.saving_us, part.saving_us ?? 0));
  return {
    torch: { title: `torch, ${unit}`, field: "torch_total_us", show: write },
    ours: { title: `Ours, ${unit}`, field: "ours_total_us", show: write },
    bars: { title: "", field: "ours_total_us", className: "spread", wide: true, show: bars },
    saving: { title: `Might save, ${unit}`, value: (part) => part.saving_us ?? -1, show: (us) => (us > 0 ? span("saved", write(us)) : span("minor", us ? "?" : "0")) },
    aboveRoof: { title: `Above roofline, ${unit}`, field: "above_roof_us", show: (us) => span("minor", write(us)) },
  };
}

function stepCard({ rows }, count) {
  const step = stepOf(rows), { torch, ours, saving } = stepColumns(step);
  return step.parts.length > 0 && card("Where the step's time goes",
    note("Each problem's calls added up, and what tuning might save. ", link({ view: "step" }, "The whole step")),
    plainTable("costliest", [PROBLEM_COLUMN, torch, ours, saving], step.parts.slice(0, count)));
}

function stepHeadline(step) {
  const estimated = step.parts.some((part) => part.saving_us != null);
  return [
    `A step spends ${duration(step.ours_us)} in these GEMMs`, step.torch_us > 0 && `, against ${duration(step.torch_us)} under torch`, ". ",
    estimated && span("clause", step.saving_us > 0
      ? ["Tuning might save ", span("saved", `${duration(step.saving_us)} (${percent(step.saving_us / step.ours_us)})`), "."]
      : "No saving is expected from more tuning."),
  ];
}

function showStep({ run, rows }) {
  const step = stepOf(rows), columns = stepColumns(step), all_us = sum(pluck(step.parts, "ours_total_us"));
  if (!step.parts.length) return heading("No problem here has a time");
  const key = (className, name) => span(`key wide ${className}`, name);
  return [
    heading(stepHeadline(step)),
    note(withCode(sentences(
      hasCounts(run.rows)
        ? "A step is all the calls of the workload. If that holds several token counts, choose one M."
        : "This workload has no counts, so each problem is one call. Give `tilewright bench` a config.json, a trace or a table with `count`.",
      step.left_out > 0 && `The totals leave out ${counted(step.left_out, "problem")} with no time under torch.`)),
    key("torch", "torch"), key("ours", "ours"), key("saving", "might be saved")),
    sortableTable("step", [
      PROBLEM_COLUMN, columns.torch, columns.ours, columns.saving, columns.bars,
      { title: "Share", value: (part) => part.ours_total_us / all_us, show: percent },
      { title: "Calls", field: "count", show: whole },
      { title: "Basis of the saving", value: (part) => part.target.basis, className: "minor" },
      columns.aboveRoof,
    ], step.parts),
    div("basis",
      element("h2", {}, "How the saving is estimated"),
      note(withCode(sentences(
        "A problem that was already tuned is expected to save nothing. Any other is judged by its own tuned record on this card, or else by the",
        "tuned problems of its kind that are nearest in FLOPs and bytes. They give two times: at their median speed-up over torch, and at their",
        "median share of the roofline. The slower counts, or torch's time if that is less, since dispatch runs torch where it wins.",
        "It is an estimate: `tilewright tune` on the same workload finds out, costliest problem first."))),
      note(withCode(sentences(
        "The time above the roofline is the most that any kernel could save, and none saves it all. Each problem was timed alone, so this is",
        "no profile of the model. Ours is our kernel's time even where a call would run torch, unless the run was made with `--fallback`.")))),
  ];
}
