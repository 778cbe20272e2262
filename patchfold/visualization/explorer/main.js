// Page state: the current coloring and the active filters. A row is selected if it passes every filter.
// Handlers are registered with addEventListener only: an `on<event>` handler cancels its event by returning false.

const SEARCH_DEBOUNCE_MS = 150, DRAG_THRESHOLD_PIXELS = 3;

async function main() {
  const darkQuery = matchMedia("(prefers-color-scheme: dark)"), rootClasses = document.documentElement.classList;
  rootClasses.toggle("dark", darkQuery.matches);
  $("h1").textContent = document.title;
  $("#subtitle").textContent = "Loading…";
  const data = await unpackPayload($("#data").textContent), {low, high, size} = data.viewport;
  $("#subtitle").textContent = data.subtitle;
  $("#note").textContent = data.note;

  // Plot coordinates are in pixels of the viewport. Rows outside the viewport are clamped to its edge.
  const scaleToPlot = (axis, value) => ((value - low[axis]) / (high[axis] - low[axis])) * size[axis];
  [data.x, data.y] = data.axisColumns.map((column, axis) =>
    new Float32Array(data.columns[column].values.length).map((_, row) =>
      Math.min(Math.max(scaleToPlot(axis, data.columns[column].values[row]), 0), size[axis])));
  data.toPlotCoordinates = (x, y) => [scaleToPlot(0, x), scaleToPlot(1, y)];
  for (const label of data.labels) [label.x, label.y] = data.toPlotCoordinates(label.x, label.y);
  data.clusterCodes = data.colorings[0].codes;

  const filters = new Map();
  let coloring = data.colorings[data.initialColoring], selectedRows = [], searchTimer;
  const view = await EmbeddingView.create(data, (mask) => {
    setLassoActive(false);
    setFilter("lasso", {text: "lasso", mask});
  });
  const highlightRow = (row) => renderTooltip(data, coloring, row, view.getPixelPosition(row));

  function intersectMasks(activeFilters) {
    const intersection = new Uint8Array(data.x.length).fill(1);
    for (const {mask} of activeFilters) mask.forEach((isMatch, row) => (intersection[row] &= isMatch));
    return intersection;
  }

  function renderSelection() {
    const selectionMask = intersectMasks(filters.values());
    const otherFilters = [...filters].filter(([key]) => key !== coloring).map(([, filter]) => filter);
    selectedRows = [];
    if (filters.size) selectionMask.forEach((isSelected, row) => isSelected && selectedRows.push(row));
    updateLegend(coloring, filters.get(coloring)?.entries, otherFilters.length && intersectMasks(otherFilters));
    $("#rows").hidden = !filters.size;
    renderFilters(filters, (key) => removeFilters([key]));
    renderTable(data, selectedRows, highlightRow);
    view.setSelection(coloring, selectionMask);
  }

  /** Stores `filter` under `key`. A falsy `filter` deletes the key. */
  function setFilter(key, filter) {
    if (filter) filters.set(key, filter);
    else filters.delete(key);
    renderSelection();
  }

  /** Deletes the filters under `keys`. The key "search" also empties the search box and cancels a pending search. */
  function removeFilters(keys) {
    if (keys.includes("search")) {
      clearTimeout(searchTimer);
      $("#search").value = "";
    }
    for (const key of keys) filters.delete(key);
    renderSelection();
  }

  function clearFilters() {
    removeFilters(["search", ...filters.keys()]);
  }

  function applySearch() {
    const query = $("#search").value;
    setFilter("search", query.trim() && {text: `“${query}”`, mask: searchRows(data, query)});
  }

  function toggleLegendEntry(entry) {
    const entries = new Set(filters.get(coloring)?.entries), codeMask = new Uint8Array(coloring.colors.length);
    if (!entries.delete(entry)) entries.add(entry);
    for (const {start, stop} of entries) codeMask.fill(1, start, stop);
    const text = `${coloring.name}: ${[...entries].map(({text}) => text).join("; ")}`;
    setFilter(coloring, entries.size && {text, entries, mask: coloring.codes.map((code) => codeMask[code])});
  }

  function applyColoring() {
    coloring = data.colorings[$("#coloring").selectedIndex];
    renderLegend(coloring, toggleLegendEntry);
    renderSelection();
  }

  function setLassoActive(isActive) {
    (isActive ? view.lassoTool : view.panTool).active = true;
    $("#lasso").ariaPressed = isActive;
  }

  function setDarkTheme(isDark) {
    rootClasses.toggle("dark", isDark);
    view.scheduleRedraw(0);
  }

  $("#coloring").append(...data.colorings.map(({name}) => createElement("option", name)));
  $("#coloring").selectedIndex = data.initialColoring;
  $("#coloring").addEventListener("change", applyColoring);
  $("#search").addEventListener("input", () => {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(applySearch, SEARCH_DEBOUNCE_MS);
  });
  $("#clear").addEventListener("click", clearFilters);
  $("#save").addEventListener("click", () => {
    const href = URL.createObjectURL(createCsvBlob(data.columns, selectedRows));
    Object.assign(createElement("a"), {href, download: "rows.csv"}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  });
  $("#lasso").addEventListener("click", () => setLassoActive(!view.lassoTool.active));
  $("#reset").addEventListener("click", () => view.resetZoom());
  $("#toggle-labels").addEventListener("click", () => {
    $("#labels").hidden = !$("#labels").hidden;
    $("#toggle-labels").ariaPressed = !$("#labels").hidden;
  });
  $("#theme").addEventListener("click", () => setDarkTheme(!rootClasses.contains("dark")));
  darkQuery.addEventListener("change", () => setDarkTheme(darkQuery.matches));
  window.addEventListener("keydown", (event) => {
    if (event.key === "Escape") clearFilters();
  });

  // Listen in the capture phase, because Bokeh stops the propagation of the events that it handles.
  const addCanvasListener = (type, listener) =>
    $("#canvas").addEventListener(type, listener, {capture: true, passive: true});
  const findRowAtPointer = (event) => view.findNearestRow(event.clientX, event.clientY);
  let pointerDownEvent; // undefined once the pointer has moved far enough for a drag
  $("#canvas").addEventListener("pointerleave", () => highlightRow());
  addCanvasListener("wheel", () => highlightRow());
  addCanvasListener("pointerdown", (event) => {
    pointerDownEvent = event;
    if (event.shiftKey) setLassoActive(true);
  });
  addCanvasListener("pointermove", (event) => {
    const distance = Math.hypot(event.clientX - pointerDownEvent?.clientX, event.clientY - pointerDownEvent?.clientY);
    if (distance > DRAG_THRESHOLD_PIXELS) pointerDownEvent = undefined;
    highlightRow(event.buttons ? undefined : findRowAtPointer(event));
  });
  addCanvasListener("click", (event) => {
    if (!pointerDownEvent) return;
    const row = findRowAtPointer(event), mask = new Uint8Array(data.x.length);
    setFilter("lasso", row !== undefined && {text: "one row", mask: mask.fill(1, row, row + 1)});
  });
  applyColoring();
  if ($("#search").value) applySearch(); // typed while the page was loading
}

main().catch((error) => {
  $("#subtitle").textContent = `This browser cannot display the embedding: ${error}`;
  throw error;
});
