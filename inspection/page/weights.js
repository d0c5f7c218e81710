// The numbers. A map is its lower triangle, row by row, as levels: 65535 times the weight's root.

let data; // what report.py packed
const TOP = 65535;
const WEIGHT = Float32Array.from({ length: TOP + 1 }, (_, level) => (level / TOP) ** 2);
const cellIndex = (query, key) => (query * (query + 1)) / 2 + key;

async function inflate(packed) {
  const text = atob(packed), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Each map comes as its high bytes and then its low bytes.
async function unpackMaps(packed) {
  const bytes = await inflate(packed), cells = cellIndex(data.wordOfPiece.length, 0);
  return Array.from({ length: bytes.length / (2 * cells) }, (_, map) => {
    const levels = new Uint16Array(cells), high = 2 * cells * map, low = high + cells;
    for (let i = 0; i < cells; i++) levels[i] = (bytes[high + i] << 8) | bytes[low + i];
    return { pieces: levels };
  });
}

async function unpack() {
  data = JSON.parse($("data").textContent);
  // A span is the first and the last piece of something: a unit, or one end of a link.
  data.pieces.spans = data.wordOfPiece.map((_, piece) => [piece, piece]);
  data.words.spans = [];
  data.wordOfPiece.forEach((word, piece) => ((data.words.spans[word] ??= [piece])[1] = piece));
  // The link that the page opens at comes as words, and an address counts pieces.
  const { spans } = data.words;
  data.start += `&picked=${data.link.map((words) => `${spans[words[0]][0]}-${spans[words.at(-1)][1]}`)}`;
  data.snapshots.sort((a, b) => a.step - b.step);
  [data.mask] = await unpackMaps(data.mask);
  for (const snapshot of data.snapshots) snapshot.maps = await unpackMaps(snapshot.maps);
}

// Summed over a word's keys and averaged over its queries, so rows still sum to 1.
function mergeWords(levels) {
  const { spans } = data.words, word = Int32Array.from(data.wordOfPiece);
  const merged = new Uint16Array(cellIndex(spans.length, 0)), sums = new Float64Array(spans.length);
  spans.forEach(([first, last], row) => {
    for (let query = first, at = cellIndex(first, 0); query <= last; query++) {
      for (let key = 0; key <= query; key++) sums[word[key]] += WEIGHT[levels[at++]];
    }
    for (let key = 0, at = cellIndex(row, 0); key <= row; key++) {
      merged[at + key] = Math.min(TOP, TOP * Math.sqrt(sums[key] / (last - first + 1)) + 0.5);
      sums[key] = 0;
    }
  });
  return merged;
}

const wordOf = (piece) => data.wordOfPiece[piece];
// "Units" are what the page shows now: pieces or words.
const units = () => (state.words ? data.words : data.pieces);
const count = () => units().labels.length;
const unitOf = (piece) => (state.words ? wordOf(piece) : piece);
const label = (unit) => isolated(units().labels[unit]);
const snapshot = () => data.snapshots[state.snapshot];
const levelsOf = (map) => (state.words ? (map.words ??= mergeWords(map.pieces)) : map.pieces);
const isMasked = (query, key) => key > query || !levelsOf(data.mask)[cellIndex(query, key)];
const level = (query, key) => (key > query ? 0 : levelsOf(snapshot().maps[state.head])[cellIndex(query, key)]);

const isWhole = ([first, last]) => wordOf(first - 1) !== wordOf(first) && wordOf(last + 1) !== wordOf(last);

// A span's text. Whole words are spelled as words, since their pieces may split a character.
function phrase([first, last]) {
  const parts = isWhole([first, last])
    ? data.words.text.slice(wordOf(first), wordOf(last) + 1)
    : data.pieces.text.slice(first, last + 1);
  return isolated(withBreaksShown(parts.join("")).trim() || "␣");
}

// The bits that a unit cost the model, or null for the first, which nothing predicts.
function surprise(unit) {
  const [first, last] = units().spans[unit];
  return first ? snapshot().surprise.slice(first, last + 1).reduce((a, b) => a + b) : null;
}

// How much a span reads the span `except`, and how much each unit, leaving that span out.
function reading(head, [first, last], unitOf, except = [-1, -1]) {
  const levels = snapshot().maps[head].pieces, weights = new Array(unitOf(last) + 1).fill(0);
  let excepted = 0;
  for (let query = first; query <= last; query++) {
    for (let key = 0; key <= query; key++) {
      const weight = WEIGHT[levels[cellIndex(query, key)]] / (last - first + 1);
      if (key >= except[0] && key <= except[1]) excepted += weight;
      else weights[unitOf(key)] += weight;
    }
  }
  const strongest = weights.map((weight, unit) => ({ unit, weight })).filter(({ weight }) => weight);
  return { strongest: strongest.sort((a, b) => b.weight - a.weight), excepted };
}
