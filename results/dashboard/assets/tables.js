// A column is { title, value(row), show(value, row), className }, or has `field` in place of `value`. It holds
// numbers unless it has a className. With `wide`, a phone leaves it out. A column with no value in any row is left out.

const ROWS_SHOWN = 200;

const valueOf = (column, row) => (column.value ? column.value(row) : row[column.field]);
const classOf = (column) => sentences(column.className ?? "number", column.wide && "wide");
const filled = (columns, rows) => columns.filter((column) => column && rows.some((row) => (valueOf(column, row) ?? "") !== ""));

function buildTable(properties, columns, rows, headingOf) {
  const cell = (column, row) =>
    element("td", { className: classOf(column) }, (column.show ?? blankOr(String))(valueOf(column, row), row));
  return element("table", properties,
    element("thead", {}, element("tr", {}, columns.map(headingOf))),
    element("tbody", {}, rows.map((row) => element("tr", {}, columns.map((column) => cell(column, row))))));
}

function plainTable(id, columns, rows) {
  const headingOf = (column) => element("th", { className: classOf(column) }, column.title);
  return rows.length ? div("scroll", buildTable({ id, className: "plain" }, filled(columns, rows), rows, headingOf)) : null;
}

// A view has at most one of these, since its order and length are in the address. A minus there means descending.
function sortableTable(id, allColumns, rows) {
  const columns = filled(allColumns, rows), sort = chosen().get("sort");
  const sorted = columns.find(({ title }) => [title, `-${title}`].includes(sort)), direction = sort === sorted?.title ? 1 : -1;

  function order(first, second) {
    const a = valueOf(sorted, first), b = valueOf(sorted, second);
    if (a == null || b == null) return (a == null) - (b == null); // blanks go last either way
    return direction * (typeof a === "number" && typeof b === "number" ? a - b : inOrder(a, b));
  }

  function headingOf(column, index) {
    const onclick = () => go({ sort: sort === column.title ? `-${column.title}` : column.title });
    const ariaSort = column === sorted ? (direction > 0 ? "ascending" : "descending") : null;
    return element("th", { className: classOf(column), ariaSort }, element("button", { id: `${id}-${index}`, onclick }, column.title));
  }

  const shown = (sorted ? [...rows].sort(order) : rows).slice(0, chosen().has("rows") ? Infinity : ROWS_SHOWN);
  return [
    div("card scroll flush", buildTable({ id, className: "data" }, columns, shown, headingOf)),
    shown.length < rows.length && note(`These are the first ${shown.length}. `, link({ rows: "all" }, `Show all ${whole(rows.length)}`)),
  ];
}

// The first column of a table of problems, with the group under the name.
const PROBLEM_COLUMN = {
  title: "Problem", field: "problem", className: "name",
  show: (_, row) => [problemLink(row), " ", span("minor aside", row.group)],
};
