// The map of a run's test vectors.
const REST_MS = 200; // a pointer that only crosses a mark, on its way elsewhere, doesn't choose it
const REACH = 14; // of a resting pointer, in the map's units
const SPACING = 5.5; // of the marks in a pile
const MARGIN = 26; // for the axes' titles
const RANGE_COLOURS = ["#e69f00", "#7fb069", "#2a9d8f", "#0072b2", "#3b1f6b"];
const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));
const map = byId("map");
let marks = []; // from left to right
let current = null;
let pinned = false;
let resting = 0;

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS(map.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function symbol([colour, d], filled, attributes = {}) {
  return drawing("path", { d, stroke: colour, fill: filled ? colour : "#fff", ...attributes });
}

// Move and scale places to fill the map. Both axes have one scale, so that distances can be compared.
function fit(places, largest = Infinity) {
  const width = map.viewBox.baseVal.width - MARGIN;
  const height = map.viewBox.baseVal.height - MARGIN;
  const [[left, right], [top, bottom]] = ["x", "y"].map((axis) =>
    [Math.min, Math.max].map((extreme) => extreme(...places.map((place) => place[axis]))));
  const scale = Math.min(largest, 0.93 / (Math.max((right - left) / width, (bottom - top) / height) || 1));
  for (const place of places) {
    place.x = MARGIN + width / 2 + scale * (place.x - (left + right) / 2);
    place.y = height / 2 + scale * (place.y - (top + bottom) / 2);
  }
}

// Rows at one point would hide each other, so they are laid out around it as a sunflower's seeds are.
function spread(places) {
  const byPoint = new Map();
  for (const place of places) {
    const point = `${place.x} ${place.y}`;
    byPoint.set(point, [...(byPoint.get(point) ?? []), place]);
  }
  const piles = [...byPoint.values()].filter((pile) => pile.length > 1);
  for (const pile of piles) {
    pile.sort((a, b) => b.mistake - a.mistake).forEach((place, index) => {
      place.x += SPACING * Math.sqrt(index) * Math.cos(index * GOLDEN_ANGLE);
      place.y += SPACING * Math.sqrt(index) * Math.sin(index * GOLDEN_ANGLE);
    });
  }
  return piles;
}

function outline(pile) {
  const { x, y } = pile[0];
  const radius = Math.hypot(pile.at(-1).x - x, pile.at(-1).y - y) + 7;
  return drawing("circle", { class: "pile", cx: x, cy: y, r: radius });
}

// The legend's entries as [name, style], and the entry of each row.
function colouring(run) {
  const truths = run.mapped.map((row) => data.truth[row]);
  if (data.task === "regression") {
    const sorted = truths.sort((a, b) => a - b);
    const starts = [...new Set(RANGE_COLOURS.map((_, part) => sorted[Math.floor(part * sorted.length / RANGE_COLOURS.length)]))];
    const entries = starts.map((start, part) => [`from ${short(start)}`, [RANGE_COLOURS[part], data.styles[part][1]]]);
    return [entries, (row) => starts.findLastIndex((start) => start <= data.truth[row])];
  }
  if (!byId("label-choice").hidden) {
    const label = byId("label").selectedIndex;
    const entries = [[data.labels[label], data.styles[5]], ["rows without it", data.styles.at(-1)]];
    return [entries, (row) => (data.truth[row].includes(label) ? 0 : 1)];
  }
  const labels = [...new Set(truths.flat())].sort((a, b) => a - b);
  return [labels.map((label) => [data.labels[label], data.styles[label]]), (row) => labels.indexOf(data.truth[row][0])];
}

function mapCaption(run, piles) {
  const rows = marks.length < run.rows ? `A sample of ${count(marks.length)} of the ${count(run.rows)}` : `The ${count(run.rows)}`;
  const hollow = count(marks.filter((mark) => mark.mistake).length);
  const what = {
    classes: "this run's mistakes",
    multilabel: "the rows with a wrong or missed label",
    regression: `the errors above ${short(run.tolerance)}`,
  }[data.task];
  const piled = piles.length ? " Rows with equal vectors are spread out within a dotted circle." : "";
  return `${rows} test vectors on their first two principal components. Hollow marks (${hollow}) are ${what}.${piled}`;
}

function showMap() {
  const run = chosenRun();
  const { missing, points, variance } = run.map;
  const oneLabel = data.labels.length > (data.task === "multilabel" ? 0 : data.styles.length);
  byId("inside").classList.toggle("missing", Boolean(missing));
  byId("label-choice").hidden = Boolean(missing) || !oneLabel;
  for (const id of ["map", "legend", "pointed"]) byId(id).replaceChildren();
  if (missing) return byId("map-caption").replaceChildren(missing);

  const [entries, entryOf] = colouring(run);
  marks = run.mapped.map((row, place) => ({ row, x: points[place][0], y: -points[place][1], mistake: isMistake(run, row) }));
  fit(marks);
  const piles = spread(marks);
  fit(marks, 1);
  marks.sort((a, b) => a.x - b.x);
  const [across, up] = variance.map((share, axis) => `component ${axis + 1}: ${(100 * share).toFixed(1)}% of the variance`);
  const { width, height } = map.viewBox.baseVal;
  map.append(
    drawing("text", { x: width / 2, y: height - 8 }, across),
    drawing("text", { transform: `translate(18 ${height / 2}) rotate(-90)` }, up),
    ...piles.map(outline));
  // What is drawn last lies on top: the chosen label's rows, and the mistakes.
  const layer = (mark) => mark.mistake - (oneLabel ? 2 * entryOf(mark.row) : 0);
  const layered = [...marks].sort((a, b) => layer(a) - layer(b));
  for (const { row, x, y, mistake } of layered) {
    map.append(symbol(entries[entryOf(row)][1], !mistake, { transform: `translate(${x} ${y})`, "data-row": row }));
  }
  map.append(drawing("circle", { class: "current", r: 8 }));
  for (const [name, style] of entries) {
    byId("legend").append(element("span", "", drawing("svg", { viewBox: "-6 -6 12 12" }, symbol(style, true)), name));
  }
  byId("map-caption").replaceChildren(mapCaption(run, piles));
  byId("next-mistake").disabled = !marks.some((mark) => mark.mistake);
  choose(layered.at(-1), false);
}

function choose(mark, pin) {
  current = mark;
  pinned = pin;
  map.querySelector(".current").setAttribute("transform", `translate(${mark.x} ${mark.y})`);
  byId("pointed").replaceChildren(card(mark.row, { predicted: chosenRun() }));
}

// Go round the marks in some order, to the next one that is wanted.
function step(ordered, wanted = () => true) {
  const after = ordered.indexOf(current) + 1;
  choose([...ordered.slice(after), ...ordered.slice(0, after)].find(wanted) ?? current, true);
}

function nearest({ clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(map.getScreenCTM().inverse());
  const distance = (mark) => Math.hypot(mark.x - x, mark.y - y);
  const mark = marks.reduce((best, each) => (distance(each) < distance(best) ? each : best));
  return [mark, distance(mark)];
}

const KEYS = {
  ArrowRight: () => step(marks),
  ArrowLeft: () => step([...marks].reverse()),
  ArrowDown: () => step([...marks].sort((a, b) => a.y - b.y)),
  ArrowUp: () => step([...marks].sort((a, b) => a.y - b.y).reverse()),
  m: () => step(marks, (mark) => mark.mistake),
};
KEYS.M = KEYS.m;

map.onkeydown = (event) => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
map.onclick = (event) => choose(nearest(event)[0], true);
map.onpointermove = (event) => {
  clearTimeout(resting);
  const [mark, distance] = nearest(event);
  if (distance <= REACH) resting = setTimeout(() => pinned || choose(mark, false), REST_MS);
};
// A kept row stays until the pointer comes back for another.
map.onpointerenter = () => { pinned = false; };
map.onpointerleave = () => clearTimeout(resting);
byId("next-mark").onclick = KEYS.ArrowRight;
byId("next-mistake").onclick = KEYS.m;
byId("label").onchange = showMap;
