// Decodes the payload that payload.py packs, searches its rows, and exports them as CSV.

const TYPED_ARRAYS = {
  uint8: Uint8Array, int16: Int16Array, int32: Int32Array, float32: Float32Array, float64: Float64Array,
};

/** Decodes the base64 output of `pack_payload` in payload.py. Array references become typed arrays. */
async function unpackPayload(base64) {
  const binary = atob(base64), compressed = new Uint8Array(binary.length);
  for (let i = 0; i < binary.length; i++) compressed[i] = binary.charCodeAt(i);
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  const jsonEnd = 4 + new DataView(buffer).getUint32(0, true);
  const resolveArrays = (value) => {
    if (value?.dtype) return new TYPED_ARRAYS[value.dtype](buffer.slice(jsonEnd + value.start, jsonEnd + value.stop));
    if (value && typeof value === "object" && typeof value[0] !== "string")
      for (const key in value) value[key] = resolveArrays(value[key]);
    return value;
  };
  return resolveArrays(JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, jsonEnd - 4))));
}

/** Formats the value of `column` at `row`. Floats are rounded for display unless `fullPrecision` is set. */
function formatValue(column, row, fullPrecision = false) {
  const value = column.values[row];
  if (column.dictionary) return column.dictionary[value];
  if (Number.isNaN(value)) return "";
  if (column.type === "datetime") {
    const seconds = Math.floor(value / 1e6), microseconds = String(value - seconds * 1e6).padStart(6, "0");
    const timestamp = new Date(1000 * seconds).toISOString().slice(0, -5).replace("T", " ");
    return `${timestamp}.${microseconds}`.replace(/\.?0*$/, "");
  }
  if (Number.isSafeInteger(value)) return String(value);
  if (!fullPrecision) return String(+value.toPrecision(Math.abs(value) < 1000 ? 4 : 7));
  for (let digits = 6; column.values instanceof Float32Array && digits < 10; digits++)
    if (Math.fround(value.toPrecision(digits)) === value) return String(+value.toPrecision(digits));
  return String(value);
}

/** Returns a mask of the rows in which each term of `query` is a substring of a string or equals an integer. */
function searchRows(data, query) {
  const mask = new Uint8Array(data.x.length).fill(1);
  for (const term of query.toLowerCase().split(/\s+/).filter(Boolean)) {
    const termMask = new Uint8Array(mask.length), number = Number(term);
    for (const column of data.columns.filter(({searchable}) => searchable)) {
      if (column.dictionary) {
        column.lowercaseDictionary ??= column.dictionary.map((text) => text.toLowerCase());
        const matchesByCode = column.lowercaseDictionary.map((text) => text.includes(term));
        column.values.forEach((code, row) => (termMask[row] |= matchesByCode[code]));
      } else if (column.type === "integer" && !Number.isNaN(number)) {
        column.values.forEach((value, row) => (termMask[row] |= value === number));
      }
    }
    termMask.forEach((isMatch, row) => (mask[row] &= isMatch));
  }
  return mask;
}

/** Returns `rows` as a CSV blob. As in `export`, a leading apostrophe prevents spreadsheet formula injection. */
function createCsvBlob(columns, rows) {
  const quoteText = (text) => `"${text.replace(/^(\s*[=+\-@]|[\t\r])/, "'$1").replaceAll('"', '""')}"`;
  const formatField = (column, row) => (column.type === "string" ? quoteText : String)(formatValue(column, row, true));
  const records = Array.from(rows, (row) => columns.map((column) => formatField(column, row)));
  const header = columns.map((column) => quoteText(column.name));
  return new Blob([header, ...records].map((fields) => `${fields.join(",")}\n`), {type: "text/csv"});
}
