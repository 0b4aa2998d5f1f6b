// Every run on the page.

VIEWS.push({ name: "runs", title: "Runs", ofRun: false, applies: () => DATA.runs.length > 1, show: showRuns });

function showRuns() {
  const overTorch = (run) => pluck(run.rows, "over_torch");
  return [
    heading("Every run"),
    note("The other views show one run at a time. Speed-ups are over torch, and a loss is to any peer."),
    sortableTable("runs", [
      { title: "Run", field: "label", className: "name", show: (label, run) => [link({ ...opening(run), view: "summary" }, label || "unnamed"), " ", span("minor aside narrow", moment(run.measured_at))] },
      { title: "Median", value: (run) => median(overTorch(run)), show: toned },
      { title: "Worst", value: (run) => least(overTorch(run)), show: toned },
      { title: "Losses", value: (run) => run.rows.filter((row) => row.loss).length, show: whole },
      { title: "Problems", value: (run) => run.rows.length, show: whole, wide: true },
      { title: "Measured, UTC", field: "measured_at", className: "minor", show: moment, wide: true },
      { title: "Card", field: "gpu", className: "minor", wide: true },
    ], DATA.runs),
  ];
}
