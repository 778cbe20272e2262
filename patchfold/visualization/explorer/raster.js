// Rasterization, for rows that are too many to draw as individual markers.

function createCanvas(width, height) {
  return Object.assign(document.createElement("canvas"), {width, height});
}

function createCanvasFromImage(image) {
  const canvas = createCanvas(image.width, image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function parseHexColor(hex) {
  const rgb = parseInt(hex.trim().slice(1), 16);
  return [rgb >> 16, (rgb >> 8) & 255, rgb & 255];
}

/** Returns the flat pixel offsets and weights of a disk whose edge fades over `edgeWidth` pixels. */
function buildDiskKernel(radius, edgeWidth, stride) {
  const maxOffset = Math.ceil(radius), offsets = [], weights = [];
  for (let dy = -maxOffset; dy <= maxOffset; dy++)
    for (let dx = -maxOffset; dx <= maxOffset; dx++) {
      const weight = Math.min((radius - Math.hypot(dx, dy)) / edgeWidth, 1);
      if (weight <= 0.05) continue;
      offsets.push(dy * stride + dx);
      weights.push(weight);
    }
  return {offsets: Int32Array.from(offsets), weights: Float32Array.from(weights)};
}

/**
 * Returns a canvas with a disk for each of `rows`. A pixel has the weighted mean color of its rows, and its opacity
 * rises from `minOpacity` with the log of their density. `region` comes from `EmbeddingView.getVisibleRegion`.
 */
function rasterizeRows(data, rows, coloring, region, radius, edgeWidth, minOpacity) {
  const {left, top, scale, width, height} = region, {x, y} = data, {codes, weights: codeWeights} = coloring;
  const maxOffset = Math.ceil(radius), margin = 2 * maxOffset, stride = width + 2 * margin;
  const {offsets, weights} = buildDiskKernel(radius, edgeWidth, stride);
  const colors = Float32Array.from(coloring.colors.flatMap(parseHexColor));
  const sums = new Float32Array(4 * stride * (height + 2 * margin));
  for (const row of rows) {
    const pixelX = Math.floor((x[row] - left) * scale), pixelY = Math.floor((top - y[row]) * scale);
    if (pixelX < -maxOffset || pixelX >= width + maxOffset) continue;
    if (pixelY < -maxOffset || pixelY >= height + maxOffset) continue;
    const center = (pixelY + margin) * stride + pixelX + margin, code = codes[row];
    for (let k = 0; k < offsets.length; k++) {
      const index = 4 * (center + offsets[k]), weight = weights[k] * codeWeights[code];
      sums[index] += weight * colors[3 * code];
      sums[index + 1] += weight * colors[3 * code + 1];
      sums[index + 2] += weight * colors[3 * code + 2];
      sums[index + 3] += weight;
    }
  }
  let totalWeight = 0, nonEmptyCount = 0;
  for (let index = 3; index < sums.length; index += 4) {
    totalWeight += sums[index];
    if (sums[index]) nonEmptyCount++;
  }
  const image = new ImageData(width, height), pixels = image.data;
  const maxLogDensity = Math.log1p((3 * totalWeight) / nonEmptyCount);
  for (let pixelY = 0, target = 0; pixelY < height; pixelY++) {
    const lineEnd = target + 4 * width;
    for (let source = 4 * ((pixelY + margin) * stride + margin); target < lineEnd; source += 4, target += 4) {
      const weight = sums[source + 3];
      if (!weight) continue;
      for (let channel = 0; channel < 3; channel++) pixels[target + channel] = sums[source + channel] / weight;
      const density = Math.min(Math.log1p(weight) / maxLogDensity, 1);
      pixels[target + 3] = 255 * (minOpacity * Math.min(weight, 1) + (1 - minOpacity) * density);
    }
  }
  return createCanvasFromImage(image);
}

/** Returns a canvas with the precomputed density of all the store's rows, drawn in `color`. */
function renderDensity({opacity, width, height}, color) {
  const image = new ImageData(width, height), [red, green, blue] = parseHexColor(color);
  const pixels = new Uint32Array(image.data.buffer), packedColor = red | (green << 8) | (blue << 16);
  for (let index = 0; index < pixels.length; index++) pixels[index] = packedColor | (opacity[index] << 24);
  return createCanvasFromImage(image);
}
