// The filters, which choose the rows that every view of a run shows.

const OUTCOMES = [
  { value: "losses", label: "Losses", holds: (row) => row.loss },
  { value: "errors", label: "Wrong or less accurate", holds: (row) => row.fault },
  { value: "unsupported", label: "Unsupported", holds: (row) => row.unsupported != null && !row.fault },
];

const byField = (field, label = String) => (rows) =>
  [...groupBy(rows, field).keys()].map((key) => ({ value: String(key), label: label(key), holds: (row) => row[field] === key }));

const MENUS = [
  { name: "group", any: "All groups", options: byField("group", groupName) },
  { name: "dtype", any: "All dtypes", options: byField("dtype") },
  { name: "m", any: "All M", options: (rows) => byField("m", (m) => `M = ${m}`)(rows).sort((a, b) => a.value - b.value) },
  { name: "only", any: "All results", options: (rows) => OUTCOMES.filter(({ holds }) => rows.some(holds)) },
];
const NO_FILTERS = Object.fromEntries(["words", ...pluck(MENUS, "name")].map((name) => [name, null]));

const searchable = (text) => text.toLowerCase().replaceAll("×", "x");

// A word that starts with a digit matches from the start of a number, so 16x4096 does not find 416x4096.
function holdsWord(text, word) {
  for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + 1)) {
    if (at === 0 || !/\d\d/.test(text[at - 1] + word[0])) return true;
  }
  return false;
}

// Each menu with its options in this run, and the chosen one. A choice that the run lacks is shown, and matches nothing.
function menusOf(run) {
  return MENUS.map((menu) => {
    const options = menu.options(run.rows), value = chosen().get(menu.name);
    if (value != null && !pluck(options, "value").includes(value)) options.push({ value, label: `${value} (none)`, holds: () => false });
    return { ...menu, options, value, holds: options.find((option) => option.value === value)?.holds ?? (() => true) };
  });
}

function filteredRows(run) {
  const words = searchable(chosen().get("words") ?? "").split(/\s+/).filter(Boolean), menus = menusOf(run);
  const text = (row) => searchable([row.problem, row.group, row.config, row.origin, row.unsupported].join(" "));
  return run.rows.filter((row) => menus.every(({ holds }) => holds(row)) && words.every((word) => holdsWord(text(row), word)));
}

// The changes that open another run. They drop the filters that it has no problem for.
function opening(run) {
  const lacking = MENUS.filter((menu) => !pluck(menu.options(run.rows), "value").includes(chosen().get(menu.name)));
  return { run: run.id, baseline: null, ...Object.fromEntries(lacking.map(({ name }) => [name, null])) };
}

function showFilters({ run, rows }) {
  const words = chosen().get("words") ?? "", menus = menusOf(run);
  if ($("words").value !== words) $("words").value = words;
  $("words").oninput = () => go({ words: $("words").value || null }, { typed: true });
  for (const { name, any, options, value } of menus) {
    fillSelect($(name), [[null, any], ...options.map((option) => [option.value, option.label])], value, (choice) => go({ [name]: choice }));
    $(name).classList.toggle("set", value != null);
  }
  const typical = median(pluck(rows, "over_torch"));
  $("shown").replaceChildren(...present(words || menus.some(({ value }) => value != null) ? [
    facts(`${whole(rows.length)} of ${counted(run.rows.length, "problem")}`, typical && `median ${ratio(typical)} over torch`),
    " · ", link(NO_FILTERS, "Clear"),
  ] : []));
}

// A problem's name, which leads to its row.
const problemLink = (row) => link({ ...NO_FILTERS, view: "problems", words: row.problem }, shape(row.problem));
