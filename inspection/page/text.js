// The text, tinted, and the numbers of the token in focus.

const MOST_BITS = 16; // the darkest tint
const ROWS = 5;

function buildText() {
  $("text").dir = data.rightToLeft ? "rtl" : "ltr";
  $("text").replaceChildren(...units().text.map((text, unit) =>
    Object.assign(element("span", withBreaksShown(text)), { onpointermove: () => point({ query: unit }), onclick: () => pick(unit) })));
}

function pick(unit) {
  const span = units().spans[unit], picked = state.picked.length === 1 ? [...state.picked, span] : [span];
  select({ picked, cell: null, token: Math.max(...picked.flat()) });
}

function tint(unit, query) {
  if (state.surprise) {
    return surprise(unit) === null ? null : shades().surprise[Math.floor(255 * Math.min(1, surprise(unit) / MOST_BITS))];
  }
  const shade = query === null ? 0 : level(query, unit) >> 8;
  return shade ? shades().weight[shade] : null;
}

function tintText() {
  const query = focusedUnit(), ends = link();
  [...$("text").children].forEach((span, unit) => {
    const shade = tint(unit, query), [piece] = units().spans[unit];
    if (shade !== span.shade) Object.assign(span.style, { backgroundColor: shade?.fill ?? "", color: shade?.ink ?? "" });
    span.shade = shade;
    span.classList.toggle("query", unit === query);
    span.classList.toggle("picked", ends.some(([first, last]) => piece >= first && piece <= last));
    span.classList.toggle("future", query !== null && unit > query);
  });
}

function describeToken() {
  const unit = focusedUnit(), reads = [], likeliest = [];
  const cost = (of) => (surprise(of) === null ? "comes first" : `cost ${surprise(of).toFixed(2)} bits`);
  if (unit === null) {
    const bits = snapshot().surprise.slice(1), mean = bits.reduce((a, b) => a + b, 0) / bits.length;
    $("token").textContent = bits.length ? `The mean surprise is ${mean.toFixed(2)} bits a piece.` : "";
  } else {
    const next = unit + 1 < count() ? ` Next came ${label(unit + 1)}, which ${cost(unit + 1)}.` : "";
    $("token").textContent = `Position ${unit}: ${label(unit)} ${cost(unit)}.${next}`;
    const span = units().spans[unit];
    for (const key of reading(state.head, span, unitOf).strongest.slice(0, ROWS)) {
      reads.push([`${label(key.unit)} (${key.unit})`, key.weight.toFixed(3)]);
    }
    for (const [text, chance] of snapshot().likeliest[span[1]]) {
      likeliest.push([isolated(text), `${(100 * chance).toFixed(1)}%`]);
    }
  }
  const padded = (rows) => Array.from({ length: ROWS }, (_, i) => rows[i] ?? ["", ""]); // so that nothing jumps
  fillTable($("reads"), [`Head ${data.heads[state.head]} reads most`, ""], padded(reads));
  fillTable($("likeliest"), ["Likeliest next", ""], padded(likeliest));
  const scale = state.surprise ? `The tint is surprise, from 0 to ${MOST_BITS} bits. ` : "";
  $("prompt").textContent = scale + (state.picked.length === 1
    ? `Now pick a second token, to rank the heads by its link with ${label(unitOf(state.picked[0][0]))}.`
    : "Point at a token for its numbers. Pick two to rank the heads by their link.");
}

function revealToken(piece) {
  scrollWithin($("text"), $("text").children[unitOf(piece)]);
}
