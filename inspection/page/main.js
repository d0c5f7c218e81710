// Drawing the page from the state, the buttons and the keys, and the start.

// Each part is drawn again only when something that it shows has changed.
const drawnWith = new Map();
function refresh(draw, ...inputs) {
  const key = JSON.stringify(inputs);
  if (drawnWith.get(draw) !== key) draw();
  drawnWith.set(draw, key);
}

function render() {
  const { snapshot, head, words, surprise, picked, zoom } = state;
  const maps = [snapshot, words, darkMode.matches], query = focusedUnit();
  refresh(pressButtons, words, surprise);
  refresh(describeStep, snapshot);
  refresh(buildText, words);
  refresh(paintThumbnails, maps);
  refresh(rankHeads, maps, picked);
  refresh(describeHead, maps, picked, head);
  const screen = [$("map").clientWidth, devicePixelRatio];
  refresh(paintMap, maps, head, zoom, screen);
  refresh(drawMap, maps, head, zoom, screen, query, outlined());
  if (data.history) refresh(drawHistory, maps, head, $("history").clientWidth, screen, hover.step);
  refresh(describeCell, maps, head, outlined());
  refresh(tintText, maps, head, picked, query, surprise);
  refresh(describeToken, maps, head, picked, query, surprise);
}

function pressButtons() {
  const pressed = { pieces: !state.words, words: state.words, "by-attention": !state.surprise, "by-surprise": state.surprise };
  for (const [id, value] of Object.entries(pressed)) $(id).setAttribute("aria-pressed", value);
}

// Scrolls the selection into sight. Of two tokens too far apart for that, the query wins.
function reveal() {
  revealHead();
  for (const [first] of link().reverse()) revealToken(first);
  if (state.cell) revealToken(state.cell[1]);
  if (state.token !== null) revealToken(state.token);
}

function showWords(words) {
  if (words === state.words) return;
  point();
  state.words = words;
  select({ zoom: showingSelection() }); // the same stretch of text has another size in the other units
  reveal();
}

function walk(by) {
  const unit = clamp((focusedUnit() ?? -1) + by, 0, count() - 1), token = units().spans[unit][1];
  point();
  glide({ token, zoom: showing(unit, unit) });
  revealToken(token);
  $("text").focus(); // so that Enter picks the token, and presses no button
}

const moveStep = (by) => select({ snapshot: clamp(state.snapshot + by, 0, data.snapshots.length - 1) });
const KEYS = {
  arrowleft: () => moveHead(0, -1), arrowright: () => moveHead(0, 1),
  arrowup: () => moveHead(-1, 0), arrowdown: () => moveHead(1, 0),
  ",": () => walk(-1), ".": () => walk(1), enter: () => focusedUnit() !== null && pick(focusedUnit()),
  "[": () => moveStep(-1), "]": () => moveStep(1),
  w: () => showWords(!state.words), s: () => select({ surprise: !state.surprise }),
  "+": () => zoomBy(2), "=": () => zoomBy(2), "-": () => zoomBy(0.5), 0: () => adjust({ zoom: null }),
  escape: () => select({ picked: [], token: null, cell: null }),
};
// On an Arabic or a Russian keyboard, the same keys by their place.
const PLACES = { Comma: ",", Period: ".", BracketLeft: "[", BracketRight: "]", KeyW: "w", KeyS: "s" };

function onKey(event) {
  const key = /^[ -~]+$/.test(event.key) ? event.key.toLowerCase() : PLACES[event.code];
  if (!KEYS[key] || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "enter" && event.target.matches("button")) return;
  if (key.startsWith("arrow") && event.target.matches("input")) return;
  event.preventDefault();
  KEYS[key]();
}

function openAddress() {
  readAddress();
  point();
  reveal();
}

addEventListener("DOMContentLoaded", async () => {
  await unpack();
  buildThumbnails();
  listenToMap();
  listenToTraining();
  $("reference").textContent = data.reference;
  $("pieces").onclick = () => showWords(false);
  $("words").onclick = () => showWords(true);
  $("by-attention").onclick = () => select({ surprise: false });
  $("by-surprise").onclick = () => select({ surprise: true });
  $("zoom-in").onclick = KEYS["+"];
  $("zoom-out").onclick = KEYS["-"];
  $("zoom-reset").onclick = KEYS[0];
  $("ranks").onclick = chooseRanked;
  $("text").onpointerleave = () => point();
  onkeydown = onKey;
  onresize = darkMode.onchange = render;
  onhashchange = openAddress;
  openAddress();
  // A notebook may load the page while it is hidden, and give it room later.
  new ResizeObserver(() => {
    render();
    reveal();
  }).observe($("map"));
  document.body.dataset.ready = Math.round(performance.now());
});
