// The choices of runs, and what they show.
const FIRST_ROWS = 5;
const MORE_ROWS = 50;
const WORDS = {
  classes: { mistakes: "The most confident mistakes", better: (a, b) => `${a} right, ${b} wrong`, alike: "both miss" },
  multilabel: {
    mistakes: "The gravest mistakes",
    better: (a, b) => `${a} gets fewer labels wrong than ${b}`,
    alike: "they make equally many mistakes in",
  },
  regression: { mistakes: "The largest errors", better: (a, b) => `${a} is closer than ${b}` },
}[data.task];

function mistakesTitle(run, wrong) {
  const which = `${run.mistakes.length} of ${count(wrong)}`;
  if (!wrong) return "This run made no mistakes";
  if (!data.ids) return `Rows that are not exactly right: ${count(wrong)}`;
  if (data.task === "classes" && !run.percent) return `Mistakes: ${which}. This run gave no probabilities`;
  return `${WORDS.mistakes}: ${which}`;
}

function showRun() {
  const index = byId("run").selectedIndex;
  const run = data.runs[index];
  byId("label").selectedIndex = run.weakest;
  showMap();
  byId("mistakes-title").replaceChildren(mistakesTitle(run, data.pairs.neither[index][index]));
  byId("mistakes").replaceChildren(...(data.ids ? run.mistakes : []).map((row) => card(row, { predicted: run })));
}

// The rows where one run is less wrong than another, by the widest margin first.
function showSide(side, title, better, worse, named) {
  const total = data.pairs.only[better][worse];
  const [ours, theirs] = [better, worse].map((index) => data.runs[index].errors);
  const margin = (row) => (ours[row] === null || theirs[row] === null ? 0 : theirs[row] - ours[row]);
  const rows = [...(data.ids ?? []).keys()].filter((row) => margin(row) > 0).sort((a, b) => margin(b) - margin(a));
  const list = element("div", "");
  const status = element("p", "caption");
  const more = element("button", "", "Show more");
  function extend(by) {
    list.append(...rows.slice(list.children.length, list.children.length + by).map((row) => card(row, named)));
    const shown = list.children.length;
    const held = rows.length < total ? ` This file holds the text of ${count(rows.length)}.` : "";
    status.replaceChildren(data.ids && shown < total ? `${count(shown)} of ${count(total)} shown.${held}` : "");
    more.hidden = shown === rows.length;
  }
  more.onclick = () => extend(MORE_ROWS);
  extend(FIRST_ROWS);
  side.replaceChildren(element("h3", "", `${title}: ${count(total)}`), list, status, more);
}

function showPair() {
  const a = byId("a").selectedIndex;
  const b = byId("b").selectedIndex;
  const { both, only, neither } = data.pairs;
  const shared = both[a][b] + only[a][b] + only[b][a] + neither[a][b];
  const named = { A: data.runs[a], B: data.runs[b] };
  const agreement = WORDS.alike
    ? `Of the ${count(shared)} test rows that they share, both get ${count(both[a][b])} right and ${WORDS.alike} ${count(neither[a][b])}.`
    : `They share ${count(shared)} test rows.`;
  byId("agreement").replaceChildren(shared ? agreement : "These runs share no test rows.");
  showSide(byId("only-a"), WORDS.better("A", "B"), a, b, named);
  showSide(byId("only-b"), WORDS.better("B", "A"), b, a, named);
}

// Shrink each table that is wider than its place. Text doesn't shrink evenly, so that may take a few steps.
function fitTables() {
  for (const place of document.querySelectorAll(".scroll")) {
    const style = place.firstElementChild.style;
    let scale = 1;
    style.removeProperty("--fit");
    while (place.scrollWidth > place.clientWidth && scale > 0.3) {
      scale *= Math.min(place.clientWidth / place.scrollWidth, 0.97);
      style.setProperty("--fit", scale);
    }
  }
}

byId("label").append(...data.labels.map((label) => new Option(label)));
byId("suspects")?.append(...data.suspects.map(suspectCard));
byId("run").onchange = showRun;
byId("a").onchange = byId("b").onchange = showPair;
addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, true);
// A browser restores the choices of an earlier visit only after it has run the script.
addEventListener("pageshow", () => {
  fitTables();
  showRun();
  showPair();
});
