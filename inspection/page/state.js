// The whole view, and its form as an address: #step=40&head=1.2&words&picked=7,1-2&cell=7,1&zoom=0,0,8
// Tokens are counted in pieces, so that a selection outlives a switch to words. Zoom is in units.

const state = {
  snapshot: 0, // an index into data.snapshots
  head: 0, // an index into data.heads
  words: false,
  surprise: false, // what tints the text
  picked: [], // up to two spans: the ends of a link
  token: null, // the query whose numbers are shown
  cell: null, // [query, key]
  zoom: null, // [top, left, size]
};
// What the pointer is over. It is shown in place of the selection, and is no part of the address.
const hover = { query: null, key: null, step: null };

const focusedUnit = () => hover.query ?? (state.token === null ? null : unitOf(state.token));
const view = () => state.zoom ?? [0, 0, count()];

// The picked spans as whole units, the later first: only that one can read the other.
function link() {
  const { spans } = units();
  const whole = state.picked.map(([first, last]) => [spans[unitOf(first)][0], spans[unitOf(last)][1]]);
  return whole.sort((a, b) => b[0] - a[0]);
}

function address() {
  const picked = state.picked.map(([first, last]) => (first === last ? first : `${first}-${last}`));
  const { words, surprise, token, cell, zoom } = state;
  const fields = { step: snapshot().step, head: data.heads[state.head], words, surprise, picked, token, cell, zoom };
  const set = Object.entries(fields).filter(([, value]) => value !== false && `${value ?? ""}`);
  return "#" + set.map(([name, value]) => (value === true ? name : `${name}=${value}`)).join("&");
}

// Whatever an address leaves out or gets wrong falls back to the default.
function readAddress() {
  const start = new URLSearchParams(data.start);
  const fields = location.hash ? new URLSearchParams(location.hash.slice(1)) : start;
  const indexIn = (values, name) => values.indexOf((values.includes(fields.get(name)) ? fields : start).get(name));
  const numbers = (text, most, separator = ",") => {
    const parts = (text ?? "").split(separator);
    return parts.every((part) => /^\d+$/.test(part) && part <= most) ? parts.map(Number) : [];
  };
  const last = data.wordOfPiece.length - 1;
  state.snapshot = Math.max(0, indexIn(data.snapshots.map(({ step }) => `${step}`), "step"));
  state.head = indexIn(data.heads, "head");
  state.words = fields.has("words");
  state.surprise = fields.has("surprise");
  const ends = (fields.get("picked") ?? "").split(",", 2).map((span) => numbers(span, last, "-"));
  state.picked = ends.filter((span) => span.length).map((span) => [Math.min(...span), Math.max(...span)]);
  const cell = numbers(fields.get("cell"), last), zoom = numbers(fields.get("zoom"), count());
  state.cell = cell.length === 2 ? cell : null;
  state.zoom = zoom.length === 3 ? zoomed(...zoom) : null;
  state.token = numbers(fields.get("token"), last)[0] ?? state.cell?.[0] ?? link()[0]?.[1] ?? null;
}

// A view that lies inside the map, or null for all of it.
function zoomed(top, left, size) {
  size = Math.max(4, size);
  const inside = (start) => clamp(Math.round(start), 0, count() - size);
  return size < count() ? [inside(top), inside(left), size] : null;
}

// A selection is a new entry in the browser's history; a mere adjustment amends the present one.
const select = (changes) => change(changes, "pushState");
const adjust = (changes) => change(changes, "replaceState");

function change(changes, method) {
  Object.assign(state, changes);
  render();
  // A notebook's frame has no address, and the notebook's history is not ours.
  if (window !== top || address() === location.hash) return;
  try {
    history[method](null, "", address());
  } catch {} // a held key can outrun the number of changes that a browser allows
}

// Browsers limit how often the address may change, so a drag writes it only once it rests.
let resting;
function glide(changes) {
  Object.assign(state, changes);
  render();
  clearTimeout(resting);
  resting = setTimeout(adjust, 150, {});
}

function point(target) {
  Object.assign(hover, { query: null, key: null, step: null }, target);
  render();
}
