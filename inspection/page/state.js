// The whole view, and its form as an address: #step=40&head=1.2&words&picked=7,1-2&cell=7,1&zoom=0,0,8
// Tokens are counted in pieces, so that a selection and a zoom outlive a switch to words.

const SMALLEST_VIEW = 4; // units on a side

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

// The nearest square of units that lies inside the map.
function fitted(top, left, size) {
  size = Math.min(Math.max(SMALLEST_VIEW, size), count());
  const inside = (start) => clamp(Math.round(start), 0, count() - size);
  return [inside(top), inside(left), size];
}

// The zoom in units, and back again. No zoom shows the whole map.
function view() {
  const [top, left, size] = state.zoom ?? [0, 0, data.wordOfPiece.length];
  return fitted(unitOf(top), unitOf(left), unitOf(top + size - 1) - unitOf(top) + 1);
}

function zoomed(...square) {
  const [top, left, size] = fitted(...square), { spans } = units(), [first] = spans[top];
  return size < count() ? [first, spans[left][0], spans[top + size - 1][1] - first + 1] : null;
}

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
  const notices = [data.note];
  const indexIn = (values, name) => {
    const asked = fields.get(name) ?? start.get(name), shown = values.includes(asked) ? asked : start.get(name);
    if (shown !== asked) notices.unshift(`This page has no ${name} ${isolated(asked)}, so it opened at ${name} ${shown}.`);
    return values.indexOf(shown);
  };
  const numbers = (text, most, separator = ",") => {
    const parts = (text ?? "").split(separator);
    return parts.every((part) => /^\d+$/.test(part) && part <= most) ? parts.map(Number) : [];
  };
  const last = data.wordOfPiece.length - 1;
  state.snapshot = Math.max(0, indexIn(data.snapshots.map(({ step }) => `${step}`), "step"));
  state.head = indexIn(data.heads, "head");
  $("notice").textContent = notices.join(" ").trim();
  state.words = fields.has("words");
  state.surprise = fields.has("surprise");
  const ends = (fields.get("picked") ?? "").split(",", 2).map((span) => numbers(span, last, "-"));
  state.picked = ends.filter((span) => span.length).map((span) => [Math.min(...span), Math.max(...span)]);
  const cell = numbers(fields.get("cell"), last), zoom = numbers(fields.get("zoom"), last);
  state.cell = cell.length === 2 ? cell : null;
  state.zoom = zoom[2] && zoom[0] + zoom[2] <= last + 1 ? zoom : null;
  state.token = numbers(fields.get("token"), last)[0] ?? state.cell?.[0] ?? link()[0]?.[1] ?? null;
}

// A selection is a new entry in the browser's history; a mere adjustment amends the present one.
const select = (changes) => change(changes, "pushState");
const adjust = (changes) => change(changes, "replaceState");

function show(changes) {
  Object.assign(state, changes);
  render();
}

function change(changes, method) {
  show(changes);
  // A notebook's frame has no address, and the notebook's history is not ours.
  if (window !== top || address() === location.hash) return;
  try {
    history[method](null, "", address());
  } catch {} // a held key can outrun the number of changes that a browser allows
}

// Browsers limit how often the address may change, so a drag writes it only once it rests.
let resting;
function glide(changes) {
  show(changes);
  clearTimeout(resting);
  resting = setTimeout(adjust, 150, {});
}

function point(target) {
  Object.assign(hover, { query: null, key: null, step: null }, target);
  render();
}
