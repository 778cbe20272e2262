// The embedding view: a Bokeh plot of the rows, overlaid with cluster labels.

const MAX_GLOW_ROWS = 20000, GLOW_PIXEL_SIZE = 7, HIT_RADIUS_PIXELS = 14;

class EmbeddingView {
  /** Up to this many rows are drawn as Bokeh markers. More are rasterized into an image. */
  static maxMarkers = 20000;

  /** Embeds the Bokeh plot and returns its view. `onLasso` receives a mask of the enclosed rows. */
  static async create(data, onLasso) {
    // Bokeh treats a pause after pointerdown as a long press, and would then ignore the drag.
    Bokeh.require("core/ui_gestures").UIGestures.press_threshold = 2 ** 30;
    const views = await Bokeh.embed.embed_item(JSON.parse($("#plot").textContent), "canvas");
    const [plotView] = views.roots;
    await plotView.ready;
    plotView.canvas_view.events_el.style.outline = "none";
    return new EmbeddingView(data, plotView.model, onLasso);
  }

  constructor(data, plot, onLasso) {
    Object.assign(this, {data, plot});
    for (const name of ["imageSource", "markerSource", "panTool", "lassoTool"])
      this[name] = plot.document.get_model_by_name(name);
    this.size = [$("#map").clientWidth, $("#map").clientHeight];
    this.labels = data.labels.map((label, rank) => ({...label, element: createElement("span", label.text), rank}));
    for (const {element, rank} of this.labels) element.style.fontSize = `${11.5 + 5 / (1 + rank / 4)}px`;
    $("#labels").append(...this.labels.map((label) => label.element));
    for (const label of this.labels) label.size = [label.element.offsetWidth + 12, label.element.offsetHeight + 8];
    plot.x_range.change.connect(() => this.updateLayout());
    plot.y_range.change.connect(() => this.updateLayout());
    plot.document.on_event("selectiongeometry", (_, {geometry, final}) => {
      if (final) onLasso(this.computePolygonMask(geometry));
    });
    new ResizeObserver(() => this.handleResize()).observe($("#map"));
    this.resetZoom();
  }

  /** Returns the visible region: its top left in plot coordinates, its size in pixels, and pixels per plot unit. */
  getVisibleRegion(pixelRatio = 1) {
    const {x_range, y_range} = this.plot, [width, height] = this.size.map((side) => Math.ceil(side * pixelRatio) || 1);
    const scale = (pixelRatio * this.size[0]) / (x_range.end - x_range.start);
    return {left: x_range.start, top: y_range.end, width, height, scale};
  }

  /** Centers the view on plot coordinates (`x`, `y`), at `scale` pixels per plot unit. */
  setCamera(x, y, scale) {
    const [halfWidth, halfHeight] = this.size.map((side) => side / scale / 2);
    this.plot.x_range.setv({start: x - halfWidth, end: x + halfWidth});
    this.plot.y_range.setv({start: y - halfHeight, end: y + halfHeight});
  }

  resetZoom() {
    const [width, height] = this.data.viewport.size;
    this.setCamera(width / 2, height / 2, 0.9 * Math.min(this.size[0] / width, this.size[1] / height) || 1);
    this.defaultScale = this.getVisibleRegion().scale;
  }

  handleResize() {
    const {left, top, scale} = this.getVisibleRegion(), [previousWidth] = this.size;
    this.size = [$("#map").clientWidth, $("#map").clientHeight];
    if (!previousWidth || scale === this.defaultScale) this.resetZoom();
    else this.setCamera(left + this.size[0] / scale / 2, top - this.size[1] / scale / 2, scale);
  }

  /** Positions the labels, hides each that overlaps one of higher priority, and schedules a redraw. */
  updateLayout(redrawDelayMs = 70) {
    const {left, top, scale} = this.getVisibleRegion(), visibleBoxes = [];
    for (const {element, x, y, size} of this.labels) {
      const center = [(x - left) * scale, (top - y) * scale];
      const overlaps = (box) => center.every((value, i) => 2 * Math.abs(value - box.center[i]) < size[i] + box.size[i]);
      element.hidden = visibleBoxes.some(overlaps);
      if (!element.hidden) visibleBoxes.push({center, size});
      Object.assign(element.style, {left: `${center[0]}px`, top: `${center[1]}px`});
    }
    this.scheduleRedraw(redrawDelayMs);
  }

  /** Draws the rows in `selectionMask` with `coloring`, and dims the others. */
  setSelection(coloring, selectionMask) {
    Object.assign(this, {coloring, selectionMask});
    const selectedCodes = new Set();
    selectionMask.forEach((isSelected, row) => isSelected && selectedCodes.add(this.data.clusterCodes[row]));
    for (const {element, code} of this.labels) element.classList.toggle("dimmed", !selectedCodes.has(code));
    this.labels.sort((a, b) => selectedCodes.has(b.code) - selectedCodes.has(a.code) || a.rank - b.rank);
    this.updateLayout(0);
  }

  scheduleRedraw(delayMs) {
    $("#map").ariaBusy = true;
    clearTimeout(this.redrawTimer);
    this.redrawTimer = setTimeout(() => this.redraw(), delayMs);
  }

  redraw() {
    const {data, coloring, selectionMask} = this, pixelRatio = Math.min(devicePixelRatio, 2);
    const region = this.getVisibleRegion(pixelRatio), {left, top, scale, width, height} = region;
    const right = left + width / scale, bottom = top - height / scale;
    const coloredRows = [], dimmedRows = [], dimmedColor = getComputedStyle(document.body).getPropertyValue("--dimmed");
    for (let row = 0; row < selectionMask.length; row++)
      if (data.x[row] >= left && data.x[row] <= right && data.y[row] >= bottom && data.y[row] <= top)
        (selectionMask[row] ? coloredRows : dimmedRows).push(row);
    const computeRadius = (rowCount) =>
      Math.min(Math.max((0.2 * Math.sqrt((width * height) / rowCount)) / pixelRatio, 1.05), 4);
    const baseRadius = computeRadius(coloredRows.length + dimmedRows.length);
    const useMarkers = coloredRows.length <= EmbeddingView.maxMarkers;

    const context = createCanvas(width, height).getContext("2d", {willReadFrequently: true});
    const drawLayer = (alpha, canvas, ...box) => {
      context.globalAlpha = alpha;
      context.drawImage(canvas, ...box);
    };
    if (data.density) {
      const [x0, x1, y0, y1] = data.density.extent;
      const [u0, v0] = data.toPlotCoordinates(x0, y0), [u1, v1] = data.toPlotCoordinates(x1, y1);
      const box = [(u0 - left) * scale, (top - v1) * scale, (u1 - u0) * scale, (v1 - v0) * scale];
      drawLayer(dimmedRows.length ? 0.2 : 0.6, renderDensity(data.density, dimmedColor), ...box);
    }
    if (dimmedRows.length) {
      const grayColoring = {codes: new Uint8Array(selectionMask.length), colors: [dimmedColor], weights: [1]};
      const radius = pixelRatio * (0.8 * baseRadius + 0.4);
      drawLayer(0.55, rasterizeRows(data, dimmedRows, grayColoring, region, radius, 1, 0.5), 0, 0);
    }
    const glowRegion = this.getVisibleRegion(1 / GLOW_PIXEL_SIZE), glowScale = pixelRatio * GLOW_PIXEL_SIZE;
    const step = Math.ceil(coloredRows.length / MAX_GLOW_ROWS), glowRows = coloredRows.filter((_, i) => i % step === 0);
    const unweightedColoring = {...coloring, weights: coloring.colors.map(() => 1)};
    const glow = rasterizeRows(data, glowRows, unweightedColoring, glowRegion, 4, 4, 0);
    drawLayer(0.17, glow, 0, 0, glowScale * glowRegion.width, glowScale * glowRegion.height);
    if (!useMarkers)
      drawLayer(1, rasterizeRows(data, coloredRows, coloring, region, pixelRatio * (baseRadius + 0.3), 1, 0.45), 0, 0);
    const pixels = context.getImageData(0, 0, width, height).data.buffer;
    const image = new (Bokeh.require("core/util/ndarray").Uint32NDArray)(pixels, [height, width]);
    this.imageSource.data = {image: [image], x: [left], y: [bottom], dw: [right - left], dh: [top - bottom]};

    const getWeight = (row) => coloring.weights[coloring.codes[row]];
    const markerRows = useMarkers ? coloredRows.sort((a, b) => getWeight(a) - getWeight(b)) : [];
    this.markerSource.data = {
      x: markerRows.map((row) => data.x[row]),
      y: markerRows.map((row) => data.y[row]),
      size: markerRows.map(() => 2 * Math.cbrt(baseRadius * computeRadius(markerRows.length) ** 2)),
      color: markerRows.map((row) => coloring.colors[coloring.codes[row]]),
    };
    this.coloredRows = coloredRows;
    requestAnimationFrame(() => ($("#map").ariaBusy = false));
  }

  getPixelPosition(row) {
    const {left, top, scale} = this.getVisibleRegion();
    return [(this.data.x[row] - left) * scale, (top - this.data.y[row]) * scale];
  }

  /** Returns the colored row nearest to a pixel, or undefined if none is within HIT_RADIUS_PIXELS. */
  findNearestRow(pixelX, pixelY) {
    const {left, top, scale} = this.getVisibleRegion(), {x, y} = this.data;
    const plotX = left + pixelX / scale, plotY = top - pixelY / scale;
    let nearestRow, minSquaredDistance = (HIT_RADIUS_PIXELS / scale) ** 2;
    for (const row of this.coloredRows ?? []) {
      const squaredDistance = (x[row] - plotX) ** 2 + (y[row] - plotY) ** 2;
      if (squaredDistance < minSquaredDistance) [nearestRow, minSquaredDistance] = [row, squaredDistance];
    }
    return nearestRow;
  }

  /** Returns a mask of the rows inside `polygon`, by filling it on a canvas and reading each row's pixel. */
  computePolygonMask(polygon) {
    const {left, top, scale, width, height} = this.getVisibleRegion(2), {x, y} = this.data;
    const context = createCanvas(width, height).getContext("2d", {willReadFrequently: true});
    polygon.x.forEach((plotX, i) => context.lineTo((plotX - left) * scale, (top - polygon.y[i]) * scale));
    context.fill();
    const pixels = context.getImageData(0, 0, width, height).data;
    return Uint8Array.from(x, (plotX, row) => {
      const pixelX = Math.floor((plotX - left) * scale), pixelY = Math.floor((top - y[row]) * scale);
      return pixelX >= 0 && pixelX < width && pixels[4 * (pixelY * width + pixelX) + 3] > 127;
    });
  }
}
