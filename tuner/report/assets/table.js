// A table whose order and length are part of the address.
"use strict";

const ROWS_A_CLICK = 250;
const isAbsent = (value) => value === null || value === undefined;

function moreButton(left, onClick) {
  const button = element("button.more", `Show more (${formatCount(left)} left)`);
  button.addEventListener("click", onClick);
  return button;
}

// An order is a column's name, with a minus in front for descending. Rows without a value come last either way.
function inOrder(rows, columns, order) {
  const column = columns.find(({ name }) => [name, `-${name}`].includes(order));
  if (!column) return rows;
  const direction = order === column.name ? 1 : -1;
  return rows.toSorted((first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    return isAbsent(a) || isAbsent(b) ? isAbsent(a) - isAbsent(b) : direction * compare(a, b);
  });
}

// `key` names the table in the address. A column has a `name` and a `value` to sort by. It may have `format` (for a
// number), `cell`, and `kind` (a class; a phone hides "optional" columns, except the one that the table is sorted by).
// A table that `folds` repeats those columns under the first, where only a phone shows them.
// Rows that `isMarked` are highlighted, and are listed however far down they come.
function table(key, columns, rows, { order = "", shown = 25, folds = false, isMarked = () => false } = {}) {
  const holder = element("div");
  const [orderKey, lengthKey] = [`${key}.sort`, `${key}.rows`];
  const orders = columns.flatMap(({ name }) => [name, `-${name}`]);
  const currentOrder = () => choiceOf(orderKey, orders, order);

  function heading(column, place, kind) {
    const node = element(`th.${kind}`, element("button", column.name));
    const direction = { [column.name]: "ascending", [`-${column.name}`]: "descending" }[currentOrder()];
    if (direction) node.setAttribute("aria-sort", direction);
    node.addEventListener("click", () => {
      setState({ [orderKey]: direction === "ascending" ? `-${column.name}` : column.name });
      draw();
      holder.querySelectorAll("th button")[place].focus();
    });
    return node;
  }

  function content(column, row) {
    const value = column.value(row);
    return isAbsent(value) ? null : (column.cell?.(row) ?? (column.format ?? String)(value));
  }

  function folded(row, kinds) {
    const isHidden = (column, place) => kinds[place].endsWith("optional") && !isAbsent(column.value(row));
    const entry = (column) => element("span", element("span.faint", `${column.name} `), content(column, row));
    return element("div.phone", element("div.folded", columns.filter(isHidden).map(entry)));
  }

  const cell = (row, kinds) => (column, place) =>
    element(`td.${kinds[place]}`, content(column, row), folds && place === 0 && folded(row, kinds));

  function draw() {
    const length = Math.max(Number(stateOf(lengthKey)) || 0, shown);
    const sortedBy = currentOrder().replace(/^-/, "");
    const kinds = columns.map(({ name, format, kind }) =>
      [format && "number", kind, name === sortedBy && "sorted"].filter(Boolean).join("."),
    );
    const listed = inOrder(rows, columns, currentOrder()).filter((row, place) => place < length || isMarked(row));
    const line = (row) => element(isMarked(row) ? "tr.marked" : "tr", columns.map(cell(row, kinds)));
    const headings = columns.map((column, place) => heading(column, place, kinds[place]));
    const grid = element("table", element("thead", element("tr", headings)), element("tbody", listed.map(line)));
    const lengthen = () => {
      setState({ [lengthKey]: length + ROWS_A_CLICK });
      draw();
    };
    const left = rows.length - listed.length;
    fill(holder, element("div.scroll", grid), left > 0 && moreButton(left, lengthen));
  }

  draw();
  return holder;
}
