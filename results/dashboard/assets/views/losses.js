// The summary's card of the problems on which a peer was faster.

const LOSSES_SHOWN = 8;

function narrowestWin(run, rows) {
  const wins = rows.flatMap((row) => peersOf(run).map(({ name, index }) => ({ row, name, value: speedup(row, index) })));
  const [win] = wins.filter(({ value }) => value).sort((a, b) => a.value - b.value);
  return win && `The closest is ${shape(win.row.problem)}, at ${ratio(win.value)} over ${win.name}.`;
}

function lossesCard({ run, rows }) {
  const weighted = hasCounts(run.rows), peers = pluck(peersOf(run), "name").join(" or ");
  const losses = rows.filter((row) => row.loss)
    .map((row) => ({ ...row, behind: row.time_us / row.loss.time_us - 1, lost_us: row.count * (row.time_us - row.loss.time_us) }))
    .sort((a, b) => (weighted ? b.lost_us - a.lost_us : b.behind - a.behind));
  const inNoise = (row) => row.behind <= row.noise, slight = losses.filter(inNoise).length;
  const behind = (value, row) => span(inNoise(row) ? "even" : "loss", value < 0.0005 ? "<0.1%" : percent(value));
  return card("Where we lose",
    note(!peers ? "No peer was raced." : !losses.length ? sentences(`No problem is slower than ${peers}.`, narrowestWin(run, rows)) : sentences(
      `Slower than ${peers}, ${weighted ? "by the time lost over all calls" : "worst first"}.`,
      !run.is_workload && "Dispatch runs torch where it won.",
      slight > 0 && "Grey is within the race's noise.")),
    plainTable("losses", [
      PROBLEM_COLUMN,
      { title: "Loses to", value: (row) => row.loss.peer, className: "wraps" },
      { title: "Ours, µs", field: "time_us", show: micros, wide: true },
      { title: "Slower by", field: "behind", show: behind },
      weighted && { title: "Lost", field: "lost_us", show: duration, wide: true },
    ], losses.slice(0, LOSSES_SHOWN)),
    losses.length > LOSSES_SHOWN && note(link({ view: "problems", only: "losses", sort: "-Slower by" }, `All ${whole(losses.length)} losses`)));
}
