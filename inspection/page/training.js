// Training: the slider over the snapshots, and the chart that is tied to it.

const PLOT = { left: 34, right: 8, lossTop: 20, lossHeight: 34, scoreTop: 74, scoreHeight: 72 };
const lastStep = () => Math.max(1, data.history.steps.at(-1), data.snapshots.at(-1).step);
const plotWidth = () => $("history").clientWidth - PLOT.left - PLOT.right;

function nearest(steps, step) {
  const distances = steps.map((other) => Math.abs(other - step));
  return distances.indexOf(Math.min(...distances));
}

function describeStep() {
  const { step } = snapshot(), origin = isolated(data.name) + (step === null ? "" : `, step ${step}`);
  $("origin").textContent = origin;
  document.title = `${origin} - Heed`;
  $("step").value = state.snapshot;
  $("step").setAttribute("aria-valuetext", `step ${step}`);
}

function drawHistory() {
  const { steps, validations } = data.history, c = pen($("history")), [layer, head] = place(state.head);
  const { left, lossTop, lossHeight, scoreTop, scoreHeight } = PLOT, bottom = scoreTop + scoreHeight;
  const bits = validations.map(([, value]) => value), low = Math.min(...bits), high = Math.max(...bits);
  const across = (step) => left + (plotWidth() * step) / lastStep();
  const lossY = (value) => lossTop + (lossHeight * (high - value)) / (high - low || 1);
  const scoreY = (value) => bottom - scoreHeight * value;
  const line = (points, name, dot = 0) => {
    c.strokeStyle = c.fillStyle = colour(name);
    c.beginPath();
    for (const [step, y] of points) {
      c.lineTo(across(step), y);
      c.fillRect(across(step) - dot / 2, y - dot / 2, dot, dot);
    }
    c.stroke();
  };
  const marker = (step, name) => line([[step, lossTop - 4], [step, bottom + 6]], name);
  const scores = (name) => data.history[name].map((layers) => layers[layer][head]);

  for (const mark of [0, data.cutOff]) line([[0, scoreY(mark)], [lastStep(), scoreY(mark)]], "rule");
  for (const { step } of data.snapshots) line([[step, bottom], [step, bottom + 6]], "faint");
  const time = nearest(steps, hover.step ?? snapshot().step);
  if (hover.step !== null) marker(steps[time], "rule");
  line(validations.map(([step, value]) => [step, lossY(value)]), "ink", 3);
  for (const name of PATTERNS) line(scores(name).map((value, i) => [steps[i], scoreY(value)]), name, 3);
  c.lineWidth = 2;
  marker(snapshot().step, "pressed");

  c.font = font(11);
  const caption = `step ${snapshot().step}`, width = c.measureText(caption).width;
  c.fillText(caption, clamp(across(snapshot().step) - width / 2, 0, across(lastStep()) - width + PLOT.right), bottom + 15);
  c.fillStyle = colour("faint");
  c.fillText("held-out bits per byte", left, 7);
  for (const value of bits.length ? [low, high] : []) c.fillText(value.toFixed(2), 0, lossY(value));
  for (const mark of [0, data.cutOff, 1]) c.fillText(mark, 0, scoreY(mark));

  const loss = new Map(validations).get(steps[time]);
  const legend = PATTERNS.flatMap((name) => {
    const entry = element("span", `${name}\u00a0${scores(name)[time].toFixed(2)}`);
    entry.style.color = `var(--${name})`;
    return [" ", entry];
  });
  const measured = `At step ${steps[time]}${loss === undefined ? "" : `: ${loss.toFixed(3)} bits per byte`}.`;
  $("history-readout").replaceChildren(measured, element("br"), `Head ${data.heads[state.head]}:`, ...legend);
}

function listenToTraining() {
  const slider = $("step"), chart = $("history");
  slider.max = data.snapshots.length - 1;
  $("slider").hidden = $("step-keys").hidden = data.snapshots.length < 2;
  slider.oninput = () => show({ snapshot: Number(slider.value) });
  slider.onchange = () => select({}); // once the drag ends, so that it is one entry in the history
  $("training").hidden = !data.history;
  const stepAt = (event) => ((event.offsetX - PLOT.left) / plotWidth()) * lastStep();
  chart.onpointermove = (event) => point({ step: stepAt(event) });
  chart.onpointerleave = () => point();
  chart.onclick = (event) => select({ snapshot: nearest(data.snapshots.map(({ step }) => step), stepAt(event)) });
}
