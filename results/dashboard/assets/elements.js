// Formatting, and building elements. Strings become text nodes, never markup.

const $ = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const span = (className, ...children) => element("span", { className }, ...children);
const blankOr = (format) => (value) => (value == null ? "" : typeof value === "string" ? value : format(value));
const ratio = blankOr((value) => `${value.toFixed(2)}×`);
const micros = blankOr((value) => value.toFixed(value < 100 ? 2 : value < 1000 ? 1 : 0));
const whole = blankOr((value) => Math.round(value).toLocaleString("en"));
const percent = blankOr((value) => `${(100 * value).toFixed(Math.abs(value) < 0.1 ? 1 : 0)}%`);
const scientific = blankOr((value) => value.toExponential(1));
const signed = blankOr((value) => (value < 0 ? "−" : "+") + percent(Math.abs(value)));
const duration = (us) => (us < 1e3 ? `${micros(us)} µs` : us < 1e6 ? `${micros(us / 1e3)} ms` : `${micros(us / 1e6)} s`);
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const shape = (text) => text.replace(/^\d+(x\d+)+/, (sizes) => sizes.replaceAll("x", "×"));
const pluck = (rows, field) => rows.map((row) => row[field]);
const groupName = (group) => group || "ungrouped";
const moment = (iso) => iso.slice(0, 16).replace("T", " ");

// The colour follows the digits shown, so 1.00× is neither a win nor a loss.
const tone = (value) => (ratio(value) === "1.00×" ? "even" : value > 1 ? "win" : "loss");
const toned = (value) => (value == null ? "" : span(tone(value), ratio(value)));
const worstRatio = (row) => Math.min(row.over_torch ?? Infinity, row.over_cublaslt ?? Infinity);

function quantile(values, share) {
  const sorted = [...values].sort((a, b) => a - b);
  const place = share * (sorted.length - 1);
  const below = sorted[Math.floor(place)];
  return below + (sorted[Math.ceil(place)] - below) * (place % 1);
}

function groupBy(rows, field) {
  const groups = new Map();
  for (const row of rows) groups.get(row[field])?.push(row) ?? groups.set(row[field], [row]);
  return groups;
}

function fillSelect(select, labels, onChange) {
  select.replaceChildren(...labels.map((label) => element("option", {}, label)));
  select.onchange = () => onChange(select.selectedIndex);
  onChange(0);
}

// A column is { title, field, show(value, row), className }. It holds numbers, unless it has a className.
const alignment = (column) => column.className ?? "number";

function tableBody(columns, rows) {
  const cell = (column, row) =>
    element("td", { className: alignment(column) }, (column.show ?? String)(row[column.field], row));
  const body = element("tbody");
  for (const row of rows) body.append(element("tr", {}, ...columns.map((column) => cell(column, row))));
  return body;
}

const filled = (columns, rows) => columns.filter(({ field }) => rows.some((row) => (row[field] ?? "") !== ""));

function plainTable(table, columns, rows) {
  const headings = columns.map((column) => element("th", { className: alignment(column) }, column.title));
  table.replaceChildren(element("thead", {}, element("tr", {}, ...headings)), tableBody(columns, rows));
}

// Returns a function that shows other rows in the order that the reader has chosen.
function sortableTable(table, allColumns, allRows) {
  const columns = filled(allColumns, allRows);
  const collator = new Intl.Collator("en", { numeric: true });
  let rows = allRows, sorted = null, direction = 1;

  function order(first, second) {
    const a = first[sorted.field], b = second[sorted.field];
    if (a == null || b == null) return (a == null) - (b == null); // blanks go last either way
    return direction * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  }

  function show(newRows) {
    rows = newRows;
    table.tBodies[0].replaceWith(tableBody(columns, sorted ? [...rows].sort(order) : rows));
  }

  plainTable(table, columns, rows);
  const headings = [...table.tHead.rows[0].cells];
  columns.forEach((column, index) => {
    function onclick() {
      direction = sorted === column ? -direction : 1;
      sorted = column;
      for (const heading of headings) heading.removeAttribute("aria-sort");
      headings[index].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
      show(rows);
    }
    headings[index].replaceChildren(element("button", { onclick }, column.title));
  });
  return show;
}
