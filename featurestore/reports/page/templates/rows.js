"use strict";
// Rows as cards. Whatever comes from the data enters the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const count = (number) => number.toLocaleString("en");
const short = (number) => number.toLocaleString("en", Math.abs(number) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 1 });
const chosenRun = () => data.runs[byId("run").selectedIndex];
const isMistake = (run, row) => run.errors[row] > run.tolerance;

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const field = (name, ...children) => element("span", "", element("small", "", name), ...children);
const judged = (right, text) => element("b", right ? "right" : "wrong", `${right ? "✓" : "✗"} ${text}`);

function trueLabel(row) {
  if (data.task === "regression") return short(data.truth[row]);
  return data.truth[row].map((label) => data.labels[label]).join(", ") || "no label";
}

function verdict(run, row) {
  const truth = data.truth[row];
  const predicted = run.predicted[row];
  if (data.task === "regression") {
    return [element("b", isMistake(run, row) ? "wrong" : "right", `${short(predicted)} (off by ${short(run.errors[row])})`)];
  }
  const given = predicted.map((label, place) =>
    judged(truth.includes(label), data.labels[label] + (run.percent ? ` ${run.percent[row][place]}%` : "")));
  if (data.task === "classes") return given.length ? given : [judged(false, "no answer")];
  const missed = truth.filter((label) => !predicted.includes(label));
  const all = [...given, ...missed.map((label) => judged(false, `missed ${data.labels[label]}`))];
  return all.length ? all : [judged(true, "no label")];
}

function article(fields, cells) {
  const texts = cells.filter(([, cell]) => typeof cell === "string");
  const pictures = new Map(cells.filter(([, cell]) => typeof cell === "number").map(([column, cell]) => [cell, column]));
  const lines = texts.map(([column, text]) => element("p", "", element("small", "", column), element("bdi", "", text)));
  const images = [...pictures].map(([picture, column]) =>
    Object.assign(new Image(), { src: data.pictures[picture], alt: column, title: column }));
  return element("article", "", element("div", "", element("p", "verdict", ...fields), ...lines), ...images);
}

// A row with its cells, as the first of the named runs read them, and what each of those runs answered.
function card(row, named) {
  const fields = [
    field("label", element("b", "", trueLabel(row))),
    ...Object.entries(named).map(([name, run]) => field(name, ...verdict(run, row))),
  ];
  if (!data.ids) return article(fields, []);
  const cells = data.cells[data.sources[Object.values(named)[0].source][row]];
  return article([...fields, element("small", "id", `id ${data.ids[row]}`)], cells);
}

function suspectCard({ id, split, label, suggested }, place) {
  const fields = [
    field("label", element("b", "wrong", label)),
    field("suggested", element("b", "right", suggested)),
    element("small", "", split),
    element("small", "id", `id ${id}`),
  ];
  return article(fields, data.cells[data.suspected[place]]);
}
