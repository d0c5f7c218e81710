"use strict";
const $ = (id) => document.getElementById(id);
const PATTERNS = { previous: "#1f77b4", duplicate: "#2a8c3a", induction: "#e6550d", sink: "#8460ad" };
const BLUES = [[247, 251, 255], [198, 219, 239], [107, 174, 214], [33, 113, 181], [8, 48, 107]];
const WEIGHT = Float32Array.from({ length: 256 }, (_, level) => (level / 255) ** 2);
// Shades follow the stored square root, so that small weights show.
const SHADE = Array.from({ length: 256 }, (_, level) => {
  const at = level / 64, low = Math.floor(at);
  return BLUES[low].map((channel, i) => Math.round(channel + (BLUES[low + 1][i] - channel) * (at - low)));
});
let data, view;
const state = { head: null, words: false, picked: [], query: null };

const units = () => (state.words ? data.words : data.pieces);
const count = () => units().labels.length;
const nameOf = (head) => `${head.layer}.${head.head}`;
const isolated = (index) => `\u2068${units().labels[index]}\u2069`;
const cell = (query, key) => (query * (query + 1)) / 2 + key;
const level = (head, query, key) => (key > query ? 0 : triangle(head)[cell(query, key)]);
const weight = (head, query, key) => WEIGHT[level(head, query, key)];

// Users' text enters the page only here, and as text nodes.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

async function inflate(packed) {
  const text = atob(packed), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function triangle(head) {
  return state.words ? (head.byWord ??= mergeWords(head.byPiece)) : head.byPiece;
}

function mergeWords(levels) {
  const word = data.wordOfPiece, sizes = new Array(data.words.labels.length).fill(0);
  for (const index of word) sizes[index]++;
  const sums = new Float32Array(cell(sizes.length, 0));
  for (let query = 0, at = 0; query < word.length; query++) {
    const row = cell(word[query], 0), size = sizes[word[query]];
    for (let key = 0; key <= query; key++) sums[row + word[key]] += WEIGHT[levels[at++]] / size;
  }
  return new Uint8ClampedArray(sums.map((sum) => 255 * Math.sqrt(sum)));
}

// Draws part of a map. A pixel shows the largest of its cells, so that thin diagonals survive.
function paint(canvas, head, { top, left, size }, pixels) {
  const side = Math.min(size, pixels), levels = triangle(head), best = new Uint8Array(side * side);
  const place = Int32Array.from({ length: size }, (_, i) => Math.floor((i * side) / size));
  const column = data.rightToLeft ? place.map((x) => side - 1 - x) : place;
  for (let y = 0; y < size; y++) {
    const from = cell(top + y, left), to = place[y] * side, end = Math.min(size, top + y - left + 1);
    for (let x = 0; x < end; x++) {
      if (levels[from + x] > best[to + column[x]]) best[to + column[x]] = levels[from + x];
    }
  }
  const image = new ImageData(side, side);
  image.data.fill(255);
  best.forEach((value, i) => value && image.data.set(SHADE[value], 4 * i));
  canvas.width = canvas.height = side;
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function pen(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(context, { textBaseline: "middle", font: "12px system-ui, sans-serif" });
}

// The map's square. Its labels lie above it, and on the side where reading starts.
function frame() {
  const margin = 92, side = $("map").clientWidth - margin - 2;
  return { x: data.rightToLeft ? 2 : margin, y: margin, side, step: side / view.size };
}

function drawMap() {
  const c = pen($("map")), { x, y, side, step } = frame(), mirrored = data.rightToLeft;
  const across = (i) => x + (mirrored ? side - (i + 0.5) * step : (i + 0.5) * step);
  const down = (i) => y + (i + 0.5) * step;
  const write = (text, atX, atY, align, turned) => {
    c.save();
    c.translate(atX, atY);
    if (turned) c.rotate(-Math.PI / 2);
    c.textAlign = align;
    c.fillText(text, 0, 0, 72);
    c.restore();
  };
  c.imageSmoothingEnabled = false;
  c.drawImage(paint(element("canvas"), state.head, view, Math.floor(side * devicePixelRatio)), x, y, side, side);
  c.strokeStyle = "#c3ccd5";
  c.strokeRect(x, y, side, side);
  c.fillStyle = "#5a6875";
  write("Keys", x + side / 2, 7, "center");
  write("Queries", mirrored ? side + 86 : 7, y + side / 2, "center", true);
  const labelled = step >= 8, every = labelled ? 1 : Math.ceil(view.size / 10);
  const label = (index) => (labelled ? isolated(index) : index);
  c.font = `${labelled ? Math.min(14, step) : 11}px system-ui, sans-serif`;
  c.fillStyle = "#1b2733";
  for (let i = 0; i < view.size; i += every) {
    write(label(view.left + i), across(i), y - 5, "left", true);
    write(label(view.top + i), mirrored ? x + side + 5 : x - 5, down(i), mirrored ? "left" : "right");
  }
  c.font = "10px system-ui, sans-serif";
  for (let row = 0; step >= 26 && row < view.size; row++) {
    for (let column = 0; column < view.size; column++) {
      const value = weight(state.head, view.top + row, view.left + column);
      c.fillStyle = value > 0.35 ? "white" : "#1b2733";
      if (value >= 0.005) write(value.toFixed(2), across(column), down(row), "center");
    }
  }
  const row = focus() === null ? -1 : focus() - view.top;
  c.strokeStyle = "#e6550d";
  if (row >= 0 && row < view.size) c.strokeRect(x, y + row * step, side, step);
}

function drawHistory() {
  const { steps, validations } = data.history, c = pen($("history")), width = $("history").clientWidth;
  const across = (step) => 34 + ((width - 42) * step) / Math.max(1, steps.at(-1));
  const line = (points, colour, [low, high], top, height) => {
    c.strokeStyle = c.fillStyle = colour;
    c.beginPath();
    for (const [step, value] of points) {
      const y = top + (height * (high - value)) / (high - low || 1);
      c.lineTo(across(step), y);
      c.fillRect(across(step) - 1.5, y - 1.5, 3, 3);
    }
    c.stroke();
  };
  const bits = validations.map(([, value]) => value), range = [Math.min(...bits), Math.max(...bits)];
  c.font = "11px system-ui, sans-serif";
  line(validations, "#1b2733", range, 20, 40);
  line([[0, data.cutOff], [steps.at(-1), data.cutOff]], "#d9e0e7", [0, 1], 92, 118);
  let x = 34;
  for (const [name, colour] of Object.entries(PATTERNS)) {
    const scores = data.history[name].map((layers) => layers[state.head.layer][state.head.head]);
    line(steps.map((step, i) => [step, scores[i]]), colour, [0, 1], 92, 118);
    c.fillText(name, x, 80);
    x += c.measureText(name).width + 8;
  }
  c.fillStyle = "#5a6875";
  if (bits.length) range.forEach((value, i) => c.fillText(value.toFixed(2), 0, 60 - 40 * i));
  for (const mark of [0, data.cutOff, 1]) c.fillText(mark, 0, 210 - 118 * mark);
  c.fillText("held-out bits per byte", 34, 7);
  c.textAlign = "right";
  c.fillText(`step ${steps.at(-1)}`, width, 223);
}

const focus = () => state.query ?? (state.picked.length ? Math.max(...state.picked) : null);

function tintText() {
  const query = focus();
  [...$("text").children].forEach((span, key) => {
    const shade = query === null ? 0 : level(state.head, query, key);
    span.style.background = shade ? `rgb(${SHADE[shade]})` : "";
    span.style.color = shade > 150 ? "white" : "";
    span.classList.toggle("query", key === query);
    span.classList.toggle("picked", state.picked.includes(key));
    span.classList.toggle("future", query !== null && key > query);
  });
}

function fillTable(table, header, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((text) => element(tag, text)));
  table.replaceChildren(row("th", header), ...rows.map((cells) => row("td", cells)));
  return [...table.children].slice(1);
}

function rankHeads() {
  $("ranking").hidden = state.picked.length < 2;
  $("prompt").textContent = state.picked.length === 1
    ? `Now click a second token, to rank the heads by its link with ${isolated(state.picked[0])}.`
    : "Point at a token to see what it reads. Click two to rank the heads by their link.";
  if ($("ranking").hidden) return;
  const query = Math.max(...state.picked), key = Math.min(...state.picked);
  $("link").textContent = `${isolated(query)} reads ${isolated(key)}`;
  $("link-note").textContent = "Only the later token can read the earlier: the causal mask hides the future.";
  const ranked = data.heads.toSorted((a, b) => weight(b, query, key) - weight(a, query, key)).slice(0, 10);
  const rows = ranked.map((head) => {
    const others = triangle(head).slice(cell(query, 0), cell(query + 1, 0));
    others[key] = 0;
    const most = others.reduce((a, b) => Math.max(a, b));
    const rival = most ? `${isolated(others.indexOf(most))} ${WEIGHT[most].toFixed(2)}` : "";
    return [nameOf(head), weight(head, query, key).toFixed(2), rival];
  });
  fillTable($("ranks"), ["head", "weight", "strongest rival"], rows)
    .forEach((row, i) => (row.onclick = () => update({ head: ranked[i] })));
}

function point(query) {
  state.query = query;
  tintText();
  drawMap();
}

function pick(index) {
  update({ picked: state.picked.length === 1 ? [...state.picked, index] : [index] });
}

function update(changes) {
  const { head } = Object.assign(state, changes);
  for (const other of data.heads) other.button.setAttribute("aria-pressed", other === head);
  $("title").textContent = `Layer ${head.layer}, head ${head.head}${head.role && ": " + head.role}`;
  const names = { share: "share of the layer's output", entropy: "entropy, nats" };
  const scores = Object.entries(head.scores).map(([name, value]) => [names[name] ?? name, value.toFixed(2)]);
  fillTable($("scores"), [`${data.cutOff} or more earns a role`, ""], scores);
  rankHeads();
  point(state.query);
  if (data.history) drawHistory();
  const link = state.picked.length ? `&picked=${state.picked}` : "";
  try {
    history.replaceState(null, "", `#head=${nameOf(head)}${state.words ? "&words" : ""}${link}`);
  } catch {} // a notebook's frame has no address to keep
}

function setUnits(words, picked = []) {
  Object.assign(state, { words, query: null });
  view = { top: 0, left: 0, size: count() };
  $("pieces").setAttribute("aria-pressed", !words);
  $("words").setAttribute("aria-pressed", words);
  $("text").replaceChildren(...units().text.map((text, index) =>
    Object.assign(element("span", text.replaceAll("\n", "\u21b5\n")), {
      onmouseenter: () => point(index),
      onclick: () => pick(index),
    })));
  for (const head of data.heads) paint(head.button.firstChild, head, view, 56);
  update({ picked: picked.filter((index) => Number.isInteger(index) && index >= 0 && index < count()) });
}

function look(top, left, size) {
  const inside = (start) => Math.max(0, Math.min(count() - size, Math.round(start)));
  view = { top: inside(top), left: inside(left), size };
  drawMap();
}

// `down` and `across` say which point of the view stays in place.
function zoom(factor, down = 0.5, across = 0.5) {
  const size = Math.min(count(), Math.max(4, (factor > 1 ? Math.floor : Math.ceil)(view.size / factor)));
  look(view.top + (view.size - size) * down, view.left + (view.size - size) * across, size);
}

function pointer(event) {
  const { x, y, side } = frame(), right = (event.offsetX - x) / side;
  const down = (event.offsetY - y) / side, across = data.rightToLeft ? 1 - right : right;
  return { down, across, inside: Math.min(down, across) >= 0 && Math.max(down, across) < 1 };
}

function listen() {
  let grabbed = null;
  const rest = () => {
    $("readout").textContent = "Point for a value, scroll to zoom, drag to move. Shade is the weight's square root.";
    point(null);
  };
  $("map").onpointerdown = (event) => (grabbed = { ...pointer(event), ...view });
  $("map").onpointermove = (event) => {
    const { down, across, inside } = pointer(event), { size } = view;
    if (event.buttons && grabbed) {
      return look(grabbed.top + (grabbed.down - down) * size, grabbed.left + (grabbed.across - across) * size, size);
    }
    if (!inside) return rest();
    const query = view.top + Math.floor(down * size), key = view.left + Math.floor(across * size);
    const value = key > query ? "0 (the future is masked)" : weight(state.head, query, key).toFixed(2);
    $("readout").textContent = `${isolated(query)} (${query}) reads ${isolated(key)} (${key}): ${value}`;
    point(query);
  };
  $("map").onwheel = (event) => {
    const { down, across, inside } = pointer(event);
    if (!inside) return;
    event.preventDefault();
    zoom(event.deltaY < 0 ? 1.25 : 0.8, down, across);
  };
  $("map").onpointerleave = $("text").onmouseleave = rest;
  const move = (layers, heads) => {
    const { layer, head } = state.head;
    const next = layers
      ? data.heads.find((other) => other.layer === layer + layers && other.head === head)
      : data.heads[data.heads.indexOf(state.head) + heads];
    if (next) update({ head: next });
    next?.button.scrollIntoView({ block: "nearest" });
  };
  const walk = (by) => point(Math.max(0, Math.min(count() - 1, (state.query ?? -1) + by)));
  const keys = {
    ArrowLeft: () => move(0, -1), ArrowRight: () => move(0, 1),
    ArrowUp: () => move(-1, 0), ArrowDown: () => move(1, 0),
    ",": () => walk(-1), ".": () => walk(1), Enter: () => pick(state.query),
    w: () => setUnits(!state.words), Escape: () => update({ picked: [], query: null }),
    "+": () => zoom(2), "=": () => zoom(2), "-": () => zoom(0.5), 0: () => look(0, 0, count()),
  };
  onkeydown = (event) => {
    const action = keys[event.key] ?? keys[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Enter" && state.query === null) return;
    event.preventDefault();
    action();
  };
  $("zoom-in").onclick = keys["+"];
  $("zoom-out").onclick = keys["-"];
  $("zoom-reset").onclick = keys[0];
  $("pieces").onclick = () => setUnits(false);
  $("words").onclick = () => setUnits(true);
  onresize = () => update({});
  onhashchange = readAddress;
  rest();
}

function readAddress() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  const find = (name) => data.heads.find((head) => nameOf(head) === name);
  state.head = find(wanted.get("head")) ?? find(data.first);
  setUnits(wanted.has("words"), wanted.get("picked")?.split(",").slice(0, 2).map(Number));
}

addEventListener("DOMContentLoaded", async () => {
  data = JSON.parse($("data").textContent);
  await Promise.all(data.heads.map(async (head) => (head.byPiece = await inflate(head.packed))));
  const columns = Math.max(...data.heads.map((head) => head.head)) + 1;
  $("heads").style.gridTemplateColumns = `repeat(${columns}, minmax(40px, 130px))`;
  for (const head of data.heads) {
    head.button = element("button", element("canvas"), nameOf(head), element("b", head.role));
    Object.assign(head.button, { title: head.role, onclick: () => update({ head }) });
    head.button.style.gridArea = `${head.layer - data.heads[0].layer + 1} / ${head.head + 1}`;
    $("heads").append(head.button);
  }
  if (data.leftOut.length) $("left-out").textContent = `Left out to keep the page small: ${data.leftOut.join(", ")}`;
  $("text").dir = data.rightToLeft ? "rtl" : "ltr";
  $("training").hidden = !data.history;
  readAddress();
  listen();
  document.body.dataset.ready = Math.round(performance.now());
});
