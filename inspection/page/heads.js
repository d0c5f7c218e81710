// The heads side by side: their thumbnails, their ranking by a link, and the chosen one's scores.

const PATTERNS = ["previous", "duplicate", "induction", "sink"];
const RANKED = 10;
const place = (head) => data.heads[head].split(".").map(Number); // [layer, head]
const isPartial = () => data.heads.length < data.allHeads;

function buildThumbnails() {
  $("heads").style.setProperty("--columns", isPartial() ? 8 : data.headsPerLayer);
  $("heads").append(...data.heads.map((name, head) => {
    const button = element("button", element("canvas"), name, element("b"));
    button.classList.toggle("first", !isPartial() && place(head)[1] === 0);
    return Object.assign(button, { value: head, onclick: () => select({ head }) });
  }));
}

function paintThumbnails() {
  [...$("heads").children].forEach((button, head) => {
    paint(button.firstChild, head, [0, 0, count()], 64);
    button.lastChild.textContent = snapshot().roles[head];
  });
}

function rankHeads() {
  $("ranking").hidden = state.picked.length < 2;
  if ($("ranking").hidden) return;
  const [query, key] = link();
  $("link").textContent = `${isPartial() ? "Partial ranking: " : ""}“${phrase(query)}” reads “${phrase(key)}”`;
  $("link-note").textContent = isPartial()
    ? `Only the ${data.heads.length} of ${data.allHeads} heads on this page. heed inspect --link ranks them all.`
    : "Only the later token can read the earlier.";
  // A link between words has words for rivals, as in the terminal.
  const [rivals, rivalOf] = isWhole(query) && isWhole(key) ? [data.words, wordOf] : [data.pieces, unitOf];
  const links = data.heads.map((_, head) => ({ head, ...reading(head, query, rivalOf, key) }));
  const rows = links.sort((a, b) => b.excepted - a.excepted).slice(0, RANKED).map(({ head, excepted, strongest: [rival] }) => [
    Object.assign(element("button", data.heads[head]), { value: head }),
    excepted.toFixed(2),
    rival ? `${isolated(rivals.labels[rival.unit])} ${rival.weight.toFixed(2)}` : "",
  ]);
  fillTable($("ranks"), ["head", "weight", "strongest rival"], rows);
}

function chooseRanked(event) {
  const button = event.target.closest("tr")?.querySelector("button");
  if (!button) return;
  const [[, query], [, key]] = link();
  select({ head: Number(button.value), token: query, cell: null, zoom: showing(unitOf(query), unitOf(key)) });
  reveal();
  $("heatmap").scrollIntoView({ block: "nearest" });
}

function describeHead() {
  const [layer, head] = place(state.head), { roles, scores } = snapshot(), role = roles[state.head];
  $("title").textContent = `Layer ${layer}, head ${head}${role && ": " + role}`;
  const row = (name, title = name) => [title, scores[name][layer][head].toFixed(2)];
  fillTable($("scores"), [`${data.cutOff} or more earns a role`, ""], PATTERNS.map((name) => row(name)));
  fillTable($("measures"), ["Other measures", ""], [row("entropy", "entropy, nats"), row("share", "share of the layer's output")]);
  for (const button of document.querySelectorAll("#heads button, #ranks button")) {
    button.setAttribute("aria-pressed", Number(button.value) === state.head);
  }
  // One stop for Tab, however many heads there are: the arrows move among them.
  for (const button of $("heads").children) button.tabIndex = Number(button.value) === state.head ? 0 : -1;
}

const revealHead = () => scrollWithin($("heads"), $("heads").children[state.head], true);

// To the next head on the page, or to the nearest one in the next layer on the page.
function moveHead(layers, heads) {
  const [layer, column] = place(state.head), indices = [...data.heads.keys()];
  const distance = (head) => Math.abs(place(head)[0] - layer) * data.headsPerLayer + Math.abs(place(head)[1] - column);
  const beyond = indices.filter((head) => Math.sign(place(head)[0] - layer) === layers);
  const head = layers ? beyond.sort((a, b) => distance(a) - distance(b))[0] : indices[state.head + heads];
  if (head === undefined) return;
  select({ head });
  revealHead();
  if ($("heads").contains(document.activeElement)) $("heads").children[head].focus({ preventScroll: true });
}
