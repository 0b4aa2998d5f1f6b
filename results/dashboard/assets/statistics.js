// Summing up rows. A value that was not measured is null, and is left out.

const pluck = (rows, field) => rows.map((row) => row[field]);
const known = (values) => values.filter((value) => value != null);
const sum = (values) => known(values).reduce((total, value) => total + value, 0);

function quantile(values, share) {
  const sorted = known(values).sort((a, b) => a - b);
  if (!sorted.length) return null;
  const place = share * (sorted.length - 1), below = sorted[Math.floor(place)];
  return below + (sorted[Math.ceil(place)] - below) * (place % 1);
}

const least = (values) => quantile(values, 0);
const median = (values) => quantile(values, 0.5);
const most = (values) => quantile(values, 1);
const geometricMean = (values) => Math.exp(sum(known(values).map(Math.log)) / known(values).length);

function groupBy(rows, field) {
  const groups = new Map();
  for (const row of rows) groups.get(row[field])?.push(row) ?? groups.set(row[field], [row]);
  return groups;
}

// The speed-up over the run's peer of that index: its time over ours.
const speedup = (row, peer) => (row.time_us && row.peers_us[peer] ? row.peers_us[peer] / row.time_us : null);
const speedups = (rows, peer) => known(rows.map((row) => speedup(row, peer)));
const hasCounts = (rows) => rows.some((row) => row.count !== 1);
