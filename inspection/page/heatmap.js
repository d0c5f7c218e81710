// The chosen head's map: drawing it, and zooming, dragging and pointing in it.

const LINE = 13; // pixels that a label needs, to stay clear of the next in any script
const NOTCH = 1.25; // the zoom for one notch of a mouse's wheel
const PER_NOTCH = [100, 3, 1]; // pixels, lines or pages, by the event's deltaMode

// Part of a map, with masked cells left clear. A pixel shows the largest of its cells, so that
// thin diagonals survive.
function paint(canvas, head, [top, left, size], pixels) {
  const levels = levelsOf(snapshot().maps[head]), seen = levelsOf(data.mask);
  const side = Math.min(size, pixels), best = new Int32Array(side * side).fill(-1);
  const place = Int32Array.from({ length: size }, (_, i) => Math.floor((i * side) / size));
  const column = data.rightToLeft ? place.map((x) => side - 1 - x) : place;
  for (let y = 0; y < size; y++) {
    const from = cellIndex(top + y, left), to = place[y] * side, end = Math.min(size, top + y - left + 1);
    for (let x = 0; x < end; x++) {
      if (seen[from + x] && levels[from + x] > best[to + column[x]]) best[to + column[x]] = levels[from + x];
    }
  }
  const image = new ImageData(side, side), palette = shades().weight;
  best.forEach((value, i) => value >= 0 && image.data.set(palette[value >> 8].pixel, 4 * i));
  canvas.width = canvas.height = side;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// The map's square. Its labels lie above it, and on the side where reading starts.
function frame() {
  const width = $("map").clientWidth, c = $("map").getContext("2d");
  c.font = font(12);
  units().widest ??= Math.max(24, ...units().labels.map((text) => c.measureText(text).width));
  const margin = Math.round(Math.min(units().widest + 24, 0.3 * width));
  const side = Math.max(1, width - margin - 8); // a hidden page has no width
  return { x: data.rightToLeft ? 8 : margin, y: margin, side, pitch: side / view()[2] };
}

const painted = element("canvas"); // kept, so that pointing need not go through every cell again
const paintMap = () => paint(painted, state.head, view(), Math.max(1, Math.floor(frame().side * devicePixelRatio)));

function drawMap() {
  const { x, y, side, pitch } = frame(), c = pen($("map")), [top, left, size] = view(), mirrored = data.rightToLeft;
  const across = (key) => x + (mirrored ? side - (key - left + 0.5) * pitch : (key - left + 0.5) * pitch);
  const down = (query) => y + (query - top + 0.5) * pitch;
  const write = (text, atX, atY, align, upright = true) => {
    c.save();
    c.translate(atX, atY);
    if (!upright) c.rotate(-Math.PI / 2);
    c.textAlign = align;
    c.fillText(text, 0, 0, Math.max(y - 22, 40));
    c.restore();
  };

  c.strokeStyle = colour("rule");
  for (let offset = 0; offset < 2 * side; offset += 7) { // hatching, which shows through masked cells
    const near = Math.max(0, offset - side), far = Math.min(offset, side);
    c.moveTo(x + near, y + far);
    c.lineTo(x + far, y + near);
  }
  c.stroke();
  c.imageSmoothingEnabled = false;
  c.drawImage(painted, x, y, side, side);
  c.strokeRect(x, y, side, side);
  c.fillStyle = colour("faint");
  write("Keys", x + side / 2, 7, "center");
  write("Queries", mirrored ? x + side + y - 7 : 7, y + side / 2, "center", false);

  // Crowded labels thin out, and in the end give way to positions.
  const every = Math.ceil(LINE / pitch), named = every <= 4;
  c.fillStyle = colour("ink");
  c.font = font(every * pitch >= 17 ? 12 : 10);
  for (let i = 0; i < size; i += named ? every : Math.ceil(size / 10)) {
    write(named ? label(left + i) : left + i, across(left + i), y - 6, "left", false);
    write(named ? label(top + i) : top + i, mirrored ? x + side + 6 : x - 6, down(top + i), mirrored ? "left" : "right");
    c.fillRect(across(left + i) - 0.5, y - 3, 1, 3);
    c.fillRect(mirrored ? x + side : x - 3, down(top + i) - 0.5, 3, 1);
  }

  c.font = font(10);
  for (let query = top; pitch >= 26 && query < top + size; query++) {
    for (let key = left; key < left + size; key++) {
      const value = level(query, key);
      c.fillStyle = shades().weight[value >> 8].ink;
      if (WEIGHT[value] >= 0.005) write(WEIGHT[value].toFixed(2), across(key), down(query), "center");
    }
  }

  const query = focusedUnit();
  c.beginPath();
  c.rect(x - 1, y - 1, side + 2, side + 2);
  c.clip();
  c.strokeStyle = colour("mark");
  if (query !== null) c.strokeRect(x, down(query) - pitch / 2, side, pitch);
  c.lineWidth = 2;
  if (outlined()) {
    const [rows, columns] = outlined().map((span) => span.map(unitOf));
    const middle = ([first, last]) => (first + last) / 2, length = ([first, last]) => Math.max(6, (last - first + 1) * pitch);
    const [width, height] = [length(columns), length(rows)];
    c.strokeRect(across(middle(columns)) - width / 2, down(middle(rows)) - height / 2, width, height);
  }
  $("map").classList.toggle("zoomed", state.zoom !== null);
}

// The spans of the cell under the pointer, or else of the chosen cell, or else of the link.
function outlined() {
  const cell = hover.key === null ? state.cell?.map(unitOf) : [hover.query, hover.key];
  return cell?.map((unit) => units().spans[unit]) ?? (state.picked.length === 2 ? link() : null);
}

function describeCell() {
  $("readout").classList.toggle("hint", !outlined());
  $("readout").textContent = "Point for a value, scroll to zoom, drag to move. Shade is √weight; hatched is masked.";
  if (!outlined()) return;
  const [query, key] = outlined(), isCell = [query, key].every(([first, last]) => unitOf(first) === unitOf(last));
  const name = (span) => `${isCell ? label(unitOf(span[0])) : phrase(span)} (${unitOf(span[0])})`;
  const masked = isCell && isMasked(unitOf(query[0]), unitOf(key[0]));
  const value = masked ? "0, masked" : reading(state.head, query, unitOf, key).excepted.toFixed(3);
  $("readout").textContent = `${name(query)} reads ${name(key)}: ${value}`;
}

// The view at another size. `down` and `across` say where the cell is that stays in place.
function resized(wanted, down = 0.5, across = 0.5) {
  const [top, left, before] = view(), size = Math.max(SMALLEST_VIEW, Math.round(wanted));
  const shift = (share) => Math.floor(before * share) - Math.floor(size * share);
  return zoomed(top + shift(down), left + shift(across), size);
}

// The view, moved as little as will show a cell.
function showing(query, key) {
  const [top, left, size] = view();
  return zoomed(clamp(top, query - size + 1, query), clamp(left, key - size + 1, key), size);
}

function showingSelection() {
  const [query, key] = outlined()?.map(([first]) => unitOf(first)) ?? [focusedUnit(), focusedUnit()];
  return query === null ? state.zoom : showing(query, key);
}

// Buttons and keys zoom in on what is selected.
function zoomBy(factor) {
  state.zoom = resized(view()[2] / factor);
  adjust({ zoom: showingSelection() });
}

function listenToMap() {
  const map = $("map");
  const locate = (event) => {
    const { x, y, side } = frame(), [top, left, size] = view();
    // Browsers round the place of a click or the wheel, and not that of a move.
    const right = (Math.round(event.offsetX) - x) / side, down = (Math.round(event.offsetY) - y) / side;
    const across = data.rightToLeft ? 1 - right : right;
    const inside = Math.min(down, across) >= 0 && Math.max(down, across) < 1;
    const cell = inside ? { query: top + Math.floor(down * size), key: left + Math.floor(across * size) } : null;
    return { down, across, cell, top, left, size };
  };
  let grabbed = null, dragged = false;
  map.onpointerdown = (event) => {
    grabbed = locate(event);
    dragged = false;
  };
  map.onpointermove = (event) => {
    const { down, across, cell, size } = locate(event);
    if (!event.buttons || !grabbed || !state.zoom) return point(cell);
    const rows = grabbed.down - down, columns = grabbed.across - across;
    dragged ||= Math.hypot(rows, columns) > 0.02;
    if (dragged) glide({ zoom: zoomed(grabbed.top + rows * size, grabbed.left + columns * size, size) });
  };
  map.onpointerleave = () => {
    grabbed = null;
    point();
  };
  map.onclick = (event) => {
    const { cell } = locate(event);
    if (dragged || !cell) return;
    const [query, key] = [cell.query, cell.key].map((unit) => units().spans[unit][1]);
    select({ cell: [query, key], token: query });
    reveal();
  };
  let exactSize = 0; // not rounded to whole cells, so that a trackpad's small steps add up
  map.onwheel = (event) => {
    const { down, across, cell, size } = locate(event), notches = event.deltaY / PER_NOTCH[event.deltaMode];
    if (!cell || (notches >= 0 && !state.zoom)) return; // let the page scroll
    event.preventDefault();
    if (Math.round(exactSize) !== size) exactSize = size; // something else has zoomed
    exactSize = clamp(exactSize * NOTCH ** notches, SMALLEST_VIEW, count());
    glide({ zoom: resized(exactSize, down, across) });
    point(locate(event).cell); // at the map's edge, another cell may have come under the pointer
  };
}
