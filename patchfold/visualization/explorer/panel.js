// The legend, the row table and the tooltip. User data enters the DOM only as text nodes, through `createElement`.

const MAX_TABLE_ROWS = 200, MAX_TOOLTIP_FIELDS = 14;
const $ = (selector) => document.querySelector(selector);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tagName, ...children) {
  const element = document.createElement(tagName);
  element.append(...children);
  return element;
}

function createButton(title, onClick, ...children) {
  const button = Object.assign(createElement("button", ...children), {title});
  button.addEventListener("click", onClick);
  return button;
}

function renderLegend(coloring, onClick) {
  for (const entry of coloring.entries) {
    const swatch = createElement("i"), text = createElement("span", entry.text);
    swatch.style.background = coloring.colors[(entry.start + entry.stop - 1) >> 1];
    entry.button = createButton(entry.text, () => onClick(entry), swatch, text, createElement("small"));
    if (entry.description) entry.button.append(createElement("p", entry.description));
  }
  $("#legend").replaceChildren(...coloring.entries.map((entry) => entry.button));
}

/** Marks `selectedEntries`. With a `mask` from other filters, counts only its rows and hides the empty entries. */
function updateLegend({entries, codes, colors}, selectedEntries, mask) {
  const counts = new Uint32Array(colors.length);
  if (mask) mask.forEach((isMatch, row) => (counts[codes[row]] += isMatch));
  for (const entry of entries) {
    const count = mask ? counts.slice(entry.start, entry.stop).reduce((a, b) => a + b) : entry.count;
    const isSelected = Boolean(selectedEntries?.has(entry));
    Object.assign(entry.button, {ariaPressed: isSelected, hidden: !count && !isSelected});
    entry.button.querySelector("small").textContent = count.toLocaleString("en");
  }
}

/** Renders a button for each of `filters`, which calls `onRemove` with the filter's key. */
function renderFilters(filters, onRemove) {
  const buttons = [...filters].map(([key, {text}]) => createButton("Remove this filter", () => onRemove(key), text));
  $("#filters").replaceChildren(...buttons);
}

/** Lists the first MAX_TABLE_ROWS of `rows`. `onHover` receives the row under the pointer, or undefined. */
function renderTable(data, rows, onHover) {
  const createTableRow = (tagName, getText) =>
    createElement("tr", ...data.columns.map((column) => createElement(tagName, getText(column))));
  const tableRows = rows.slice(0, MAX_TABLE_ROWS).map((row) => {
    const tableRow = createTableRow("td", (column) => formatValue(column, row));
    for (const cell of tableRow.children) cell.title = cell.textContent;
    tableRow.addEventListener("pointerenter", () => onHover(row));
    tableRow.addEventListener("pointerleave", () => onHover());
    return tableRow;
  });
  $("#row-count").textContent = formatCount(rows.length, "row") + (data.density ? " of the sample" : "");
  $("#table-note").textContent =
    rows.length > MAX_TABLE_ROWS ? `Showing the first ${MAX_TABLE_ROWS}. The CSV contains all of them.` : "";
  $("thead").replaceChildren(createTableRow("th", (column) => column.name));
  $("tbody").replaceChildren(...tableRows);
}

/** Highlights `row` at the given pixel position and shows its values. An undefined `row` hides both. */
function renderTooltip(data, coloring, row, [x, y]) {
  const tooltip = $("#tooltip"), highlight = $("#highlight"), container = $("#map");
  tooltip.hidden = highlight.hidden = row === undefined;
  if (tooltip.hidden) return;
  const columns = data.columns.filter((column) => column.inTooltip && formatValue(column, row) !== "");
  const fields = columns.slice(0, MAX_TOOLTIP_FIELDS).flatMap((column) => [column.name, formatValue(column, row)]);
  tooltip.replaceChildren(...fields.map((text) => createElement("span", text)));
  Object.assign(highlight.style, {left: `${x}px`, top: `${y}px`, background: coloring.colors[coloring.codes[row]]});
  const computeOffset = (anchor, size, limit) =>
    Math.max(anchor + size + 22 < limit ? anchor + 14 : anchor - size - 14, 4);
  tooltip.style.left = `${computeOffset(x, tooltip.offsetWidth, container.clientWidth)}px`;
  tooltip.style.top = `${computeOffset(y, tooltip.offsetHeight, container.clientHeight)}px`;
}
