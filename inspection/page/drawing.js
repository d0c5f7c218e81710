// Elements, canvases and colours.

const $ = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

// Users' text enters the page only as text nodes: here, or through textContent.
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

// Keeps a label's direction from spilling into the sentence around it.
const isolated = (text) => `\u2068${text}\u2069`;
const withBreaksShown = (text) => text.replaceAll("\n", "↵\n");

function fillTable(table, header, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((content) => element(tag, content)));
  table.replaceChildren(row("th", header), ...rows.map((cells) => row("td", cells)));
}

// scrollIntoView would also scroll the notebook around the page.
function scrollWithin(box, node, centred = false) {
  const outer = box.getBoundingClientRect(), inner = node.getBoundingClientRect();
  const above = inner.top - outer.top, below = outer.bottom - inner.bottom, gap = 6;
  if (above >= 0 && below >= 0 && inner.bottom <= innerHeight) return;
  box.scrollTop += centred ? (above - below) / 2 : Math.min(above - gap, Math.max(0, gap - below));
}

const font = (size) => `${size}px system-ui, sans-serif`;

// A cleared canvas that is sharp on this screen.
function pen(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(context, { textBaseline: "middle", font: font(12) });
}

const darkMode = matchMedia("(prefers-color-scheme: dark)");
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// 256 shades through the given colours, each with the ink that reads best on it.
function ramp(...stops) {
  return Array.from({ length: 256 }, (_, index) => {
    const at = (index * (stops.length - 1)) / 256, low = Math.floor(at);
    const rgb = stops[low].map((from, i) => Math.round(from + (stops[low + 1][i] - from) * (at - low)));
    const [red, green, blue] = rgb.map((channel) => ((channel / 255 + 0.055) / 1.055) ** 2.4);
    const luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue;
    return { pixel: [...rgb, 255], fill: `rgb(${rgb})`, ink: luminance > 0.179 ? "black" : "white" };
  });
}

const LIGHT = {
  weight: ramp([247, 251, 255], [198, 219, 239], [107, 174, 214], [33, 113, 181], [8, 48, 107]),
  surprise: ramp([255, 255, 255], [254, 227, 145], [254, 153, 41], [204, 76, 2]),
};
const DARK = {
  weight: ramp([10, 18, 32], [20, 60, 110], [40, 115, 185], [115, 180, 230], [225, 242, 255]),
  surprise: ramp([22, 27, 34], [92, 62, 16], [184, 104, 14], [255, 176, 70]),
};
const shades = () => (darkMode.matches ? DARK : LIGHT);
