"use strict";
// Whatever comes from the data enters the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number) => number.toLocaleString("en");
const NOT_SCORED = -1, FIRST_ROWS = 5, MORE_ROWS = 50;

// Okabe and Ito's colours, each with its own shape. Labels past the seventh share the last style.
const STYLES = [
  ["#0072b2", "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"],
  ["#e69f00", "M-3.6-3.6h7.2v7.2h-7.2z"],
  ["#009e73", "M0-4.8l4.6 8.2h-9.2z"],
  ["#cc79a7", "M0-5l5 5-5 5-5-5z"],
  ["#56b4e9", "M0 4.8l4.6-8.2h-9.2z"],
  ["#d55e00", "M4.8 0l-8.2 4.6v-9.2z"],
  ["#000000", "M-4.8 0l8.2 4.6v-9.2z"],
  ["#999999", "M-2.5 0a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0"],
];

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function drawing(tag, attributes, ...children) {
  const node = document.createElementNS(byId("map").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const isRight = (run, row) => run.predicted[row] === data.truth[row];
const isWrong = (run, row) => run.predicted[row] !== NOT_SCORED && !isRight(run, row);

function verdict(name, run, row) {
  const answer = data.answers[run.predicted[row]];
  const text = (answer || "no answer") + (answer && run.percent ? ` ${run.percent[row]}%` : "");
  const mark = isRight(run, row) ? element("b", "right", `✓ ${text}`) : element("b", "wrong", `✗ ${text}`);
  return element("span", "", element("small", "", name), mark);
}

// A row with its cells, as the first of the named runs read them, and what each of those runs answered.
function card(row, named) {
  const cells = data.cells[data.sources[Object.values(named)[0].source][row]];
  const texts = cells.filter(([, cell]) => typeof cell === "string");
  const pictures = new Map(cells.filter(([, cell]) => typeof cell === "number").map(([column, cell]) => [cell, column]));
  const head = element("p", "verdict",
    element("span", "", element("small", "", "label"), element("b", "", data.answers[data.truth[row]])),
    ...Object.entries(named).map(([name, run]) => verdict(name, run, row)),
    element("small", "id", `id ${data.ids[row]}`));
  const lines = texts.map(([column, text]) => element("p", "", element("small", "", column), element("bdi", "", text)));
  const images = [...pictures].map(([picture, column]) =>
    Object.assign(new Image(), { src: data.pictures[picture], alt: column, title: column }));
  return element("article", "", element("div", "", head, ...lines), ...images);
}

function symbol([colour, d], filled, attributes = {}) {
  return drawing("path", { d, stroke: colour, fill: filled ? colour : "none", ...attributes });
}

// Both axes have one scale, so that distances can be compared.
function fitted(points, { width, height }) {
  const [[left, right], [low, high]] = [0, 1].map((axis) =>
    [Math.min, Math.max].map((extreme) => extreme(...points.map((point) => point[axis]))));
  const scale = 0.93 / (Math.max((right - left) / width, (high - low) / height) || 1);
  return points.map(([x, y]) => [width / 2 + scale * (x - (left + right) / 2), height / 2 - scale * (y - (low + high) / 2)]);
}

function showMap(run) {
  const { missing, points, variance } = run.map;
  byId("map").classList.toggle("missing", Boolean(missing));
  for (const id of ["map", "legend", "pointed"]) byId(id).replaceChildren();
  if (missing) return byId("map-caption").replaceChildren(missing);

  const labels = [...new Set(run.mapped.map((row) => data.truth[row]))].sort((a, b) => a - b);
  const style = (label) => STYLES[Math.min(labels.indexOf(label), STYLES.length - 1)];
  fitted(points, byId("map").viewBox.baseVal).forEach((point, index) => {
    const row = run.mapped[index];
    const mark = symbol(style(data.truth[row]), isRight(run, row), { transform: `translate(${point})` });
    mark.onpointerenter = () => {
      byId("map").querySelector(".current")?.classList.remove("current");
      mark.classList.add("current");
      byId("pointed").replaceChildren(element("p", "caption", "Point at a mark to read its row."), card(row, { predicted: run }));
    };
    byId("map").append(mark);
  });
  labels.slice(0, STYLES.length).forEach((label, index) => {
    const name = index === STYLES.length - 1 && labels.length > STYLES.length ? "other labels" : data.answers[label];
    byId("legend").append(element("span", "", drawing("svg", { viewBox: "-6 -6 12 12" }, symbol(style(label), true)), name));
  });
  const rows = points.length < run.rows ? `A sample of ${count(points.length)} of the ${count(run.rows)}` : `The ${count(run.rows)}`;
  const [across, up] = variance.map((share) => `${(100 * share).toFixed(1)}%`);
  byId("map-caption").replaceChildren(`${rows} test vectors on their first two principal components, which hold ` +
    `${across} (across) and ${up} (up) of the variance. Hollow marks are this run's mistakes.`);
  byId("map").lastChild.onpointerenter();
}

function showRun() {
  const index = byId("run").selectedIndex, run = data.runs[index], wrong = data.pairs.neither[index][index];
  const which = `${run.mistakes.length} of ${count(wrong)}`;
  const title = run.percent ? `The most confident mistakes: ${which}` : `Mistakes: ${which}. This run gave no probabilities`;
  showMap(run);
  byId("mistakes-title").replaceChildren(wrong ? title : "This run made no mistakes");
  byId("mistakes").replaceChildren(...run.mistakes.map((row) => card(row, { predicted: run })));
}

function showSide(side, title, right, wrong, named) {
  const total = data.pairs.only[right][wrong];
  const rows = [...data.ids.keys()].filter((row) => isRight(data.runs[right], row) && isWrong(data.runs[wrong], row));
  const list = element("div", ""), status = element("p", "caption"), more = element("button", "", "Show more");
  function extend(by) {
    list.append(...rows.slice(list.children.length, list.children.length + by).map((row) => card(row, named)));
    const held = rows.length < total ? ` This file holds the text of ${count(rows.length)}.` : "";
    status.replaceChildren(list.children.length < total ? `${count(list.children.length)} of ${count(total)} shown.${held}` : "");
    more.hidden = list.children.length === rows.length;
  }
  more.onclick = () => extend(MORE_ROWS);
  extend(FIRST_ROWS);
  side.replaceChildren(element("h3", "", `${title}: ${count(total)}`), list, status, more);
}

function showPair() {
  const a = byId("a").selectedIndex, b = byId("b").selectedIndex, { both, only, neither } = data.pairs;
  const shared = both[a][b] + only[a][b] + only[b][a] + neither[a][b], named = { A: data.runs[a], B: data.runs[b] };
  byId("agreement").replaceChildren(shared
    ? `Of the ${count(shared)} test rows that they share, both get ${count(both[a][b])} right and both miss ${count(neither[a][b])}.`
    : "These runs share no test rows.");
  showSide(byId("only-a"), "A right, B wrong", a, b, named);
  showSide(byId("only-b"), "B right, A wrong", b, a, named);
}

byId("run").onchange = showRun;
byId("a").onchange = byId("b").onchange = showPair;
// A browser restores the choices of an earlier visit only after it has run the script.
addEventListener("pageshow", () => { showRun(); showPair(); });
