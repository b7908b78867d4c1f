// The grid, the chosen head and the tables.

const { heads } = report;
const layers = [...new Set(heads.map((head) => head.layer))];
const scores = [...report.kinds.map((kind) => kind.score), "distance"].filter((score) =>
  heads.some((head) => head.scores[score] !== null),
);
const farthest = Math.max(1, ...heads.map((head) => head.scores.distance));
const baseline = report.relations.find(({ name }) => name === "subject_verb")?.baseline;
const patterns = await Promise.all(report.patterns.map(Pattern.unpack));
const view = new PatternView();
const state = { score: null, head: null, pattern: patterns[0] };

const shareOf = (score, value) => (value ?? 0) / (score === "distance" ? farthest : 1);
const shown = (score, value) => value?.toFixed(score === "distance" ? 1 : 2).replace("-0.00", "0.00") ?? "–";
const labelsOf = (head) =>
  head.labels.map((label) => tint(element("span", { className: "label" }, spoken(label)), kindOf(label).colour));
const named = (name) => heads.find((head) => head.name === name);

function buildGrid() {
  const columns = Math.max(...heads.map((head) => head.head)) + 1;
  const grid = byId("grid");
  grid.style.setProperty("--columns", columns);
  const numbers = Array.from({ length: columns }, (_, head) => (columns > 20 && head % 2 ? "" : head));
  grid.append(...["", ...numbers].map((number) => element("span", {}, number)));
  for (const head of heads) {
    if (head.head === 0) grid.append(element("span", { className: "layer" }, `L${head.layer}`));
    const title = [head.name, ...head.labels.map(spoken)].join(" · ");
    head.cell = element("button", { className: "cell", title, ariaLabel: title, onclick: () => choose(head) });
    head.cell.dataset.head = head.name;
    grid.append(head.cell);
  }
}

function colourGrid() {
  const { score, pattern } = state;
  const ink = getComputedStyle(byId("grid-note")).color;
  for (const head of heads) {
    const value = head.scores[score];
    // Most heads of most models are sinks, so those stay pale.
    const share = score ? shareOf(score, value) : { sink: 0.22, none: 0 }[head.labels[0] ?? "none"] ?? 1;
    tint(head.cell, score ? colourOfScore(score) : colourOfHead(head), share);
    head.cell.classList.toggle("strong", share > 0.62);
    head.cell.replaceChildren();
    if (score && share >= 0.1) {
      head.cell.append(element("span", {}, shown(score, value)));
    } else if (!score && pattern) {
      const canvas = head.cell.appendChild(element("canvas"));
      pattern.paint(canvas, head, share === 1 ? "#fff" : ink, 28);
    }
  }

  const kind = report.kinds.find((kind) => kind.score === score);
  const meaning = kind ? `High where a head ${kind.meaning}.` : "How many tokens away a head looks, on average.";
  const offset = score === "subject_verb" ? ` The best fixed offset scores ${shown(score, baseline)}.` : "";
  byId("grid-title").textContent = score ? capital(spoken(score)) : "Kinds of head";
  byId("grid-note").textContent = score
    ? `${meaning} Measured on ${report.sources[score]}.${offset}`
    : `A row is a layer and a square is a head${pattern ? ", with its pattern on the chosen text" : ""}. Click one.`;
}

function buildModes() {
  const buttons = [null, ...scores].map((score) => {
    const kind = report.kinds.find((kind) => kind.score === score);
    const button = element("button", {}, score ? capital(spoken(kind?.label ?? score)) : "All kinds");
    if (score) button.prepend(tint(element("i"), colourOfScore(score)));
    if (kind) button.append(element("b", {}, heads.filter((head) => head.labels.includes(kind.label)).length));
    button.onclick = () => {
      state.score = score;
      press(buttons, button);
      colourGrid();
    };
    return button;
  });
  byId("modes").append(...buttons);
  press(buttons, buttons[0]);
}

function buildSamples() {
  const buttons = patterns.map((pattern) => {
    const button = element("button", {}, pattern.title);
    button.onclick = () => {
      state.pattern = pattern;
      press(buttons, button);
      view.show(pattern, state.head);
      colourGrid();
    };
    return button;
  });
  byId("samples").append(...buttons);
  press(buttons, buttons[0]);
  byId("pattern").hidden = byId("map-figure").hidden = patterns.length === 0;
}

function choose(head) {
  state.head?.cell.setAttribute("aria-pressed", false);
  state.head = head;
  head.cell.setAttribute("aria-pressed", true);
  tint(byId("detail"), colourOfHead(head));
  byId("head-name").textContent = `Head ${head.name}`;
  byId("head-labels").replaceChildren(...labelsOf(head));
  const meaning = kindOf(head.labels[0])?.meaning ?? "fits none of the kinds";
  byId("head-meaning").textContent = `This head ${meaning}.`;
  const rows = scores.map((score) => {
    const value = head.scores[score];
    const bar = tint(element("dd", { className: "bar" }), colourOfScore(score), shareOf(score, value));
    if (score === "subject_verb") {
      bar.append(tint(element("i", { title: `best fixed offset: ${shown(score, baseline)}` }), null, baseline));
    }
    return [element("dt", {}, spoken(score)), bar, element("dd", { className: "value" }, shown(score, value))];
  });
  byId("head-scores").replaceChildren(...rows.flat());
  if (state.pattern) view.show(state.pattern, head);
}

// A column has a `title`, a `value` to sort by, and perhaps `content`, `colour`, `share`, `words`.
function buildTable(id, items, columns, headOf) {
  const rows = items.map((item) => {
    const cells = columns.map(({ value, content, colour, share, words }) => {
      const cell = element("td", { className: words ? "words" : "" }, ...[(content ?? value)(item)].flat());
      return share ? tint(cell, colour, 0.5 * share(item)) : cell;
    });
    const onclick = () => {
      choose(headOf(item));
      byId("detail").scrollIntoView({ block: "nearest", behavior: "smooth" });
    };
    return { item, node: element("tr", { onclick }, ...cells) };
  });
  const body = element("tbody", {}, ...rows.map(({ node }) => node));

  const titles = columns.map(({ title, value, words }) => {
    const cell = element("th", { className: words ? "words" : "" }, element("button", {}, title));
    cell.onclick = () => {
      const rising = cell.ariaSort ? cell.ariaSort === "descending" : Boolean(words);
      for (const other of titles) other.ariaSort = null;
      cell.ariaSort = rising ? "ascending" : "descending";
      const sorted = rows.toSorted((first, second) => {
        const [a, b] = [value(first.item), value(second.item)];
        if (a === null || b === null) return (a === null) - (b === null);
        return ((a > b) - (a < b)) * (rising ? 1 : -1);
      });
      body.append(...sorted.map(({ node }) => node));
    };
    return cell;
  });
  byId(id).querySelector("table").append(element("thead", {}, element("tr", {}, ...titles)), body);
  byId(id).hidden = items.length === 0;
}

function buildTables() {
  const scoreColumns = scores.map((score) => ({
    title: spoken(score),
    value: (head) => head.scores[score],
    content: (head) => shown(score, head.scores[score]),
    colour: colourOfScore(score),
    share: (head) => shareOf(score, head.scores[score]),
  }));
  buildTable("all-heads", heads, [
    { title: "head", words: true, value: (head) => head.index, content: (head) => head.name },
    { title: "kind", words: true, value: (head) => head.labels[0] ?? null, content: labelsOf },
    ...scoreColumns,
  ], (head) => head);

  const fromTreebank = Object.keys(heads[0].relations).length > 0;
  buildTable("relations", fromTreebank ? report.relations : [], [
    { title: "relation", words: true, value: (row) => spoken(row.name) },
    { title: "pairs", value: (row) => row.pairs },
    { title: "best head", value: (row) => named(row.head).index, content: (row) => row.head },
    {
      title: "accuracy",
      value: (row) => row.accuracy,
      content: (row) => percent(row.accuracy),
      colour: colourOfScore("subject_verb"),
      share: (row) => row.accuracy - row.baseline,
    },
    { title: "fixed offset", value: (row) => row.baseline, content: (row) => `${percent(row.baseline)} at ${row.offset}` },
  ], (row) => named(row.head));

  const loss = (title, name) => ({ title, value: (row) => row[name], content: (row) => row[name]?.toFixed(3) ?? "–" });
  buildTable("ablations", report.ablations, [
    { title: "heads", words: true, value: (row) => row.heads.join(", ") },
    { title: "on", words: true, value: (row) => row.source },
    loss("with them", "loss"),
    loss("without", "ablated_loss"),
    loss("change", "change"),
  ], (row) => named(row.heads[0]));
}

function firstHeadToShow() {
  for (const { label, score } of report.kinds) {
    const labelled = heads.filter((head) => head.labels.includes(label));
    if (labelled.length) return labelled.toSorted((a, b) => b.scores[score] - a.scores[score])[0];
  }
  return heads[0];
}

document.title = `Attention heads of ${report.model}`;
byId("model").textContent = report.model;
byId("summary").textContent =
  `${report.causal ? "A causal model" : "An encoder"} with ${heads.length.toLocaleString("en")} heads ` +
  `in ${layers.length} layers.`;
if (report.sources.induction === report.sources.sink) {
  byId("summary").append(` Kinds are as they show on ${report.sources.sink}; other texts bring out others.`);
}
for (const source of new Set(scores.map((score) => report.sources[score]))) {
  const measured = scores.filter((score) => report.sources[score] === source).map(spoken);
  byId("sources").append(element("dt", {}, measured.join(", ")), element("dd", {}, source));
}
buildModes();
buildGrid();
buildSamples();
buildTables();
colourGrid();
choose(firstHeadToShow());
matchMedia("(prefers-color-scheme: dark)").onchange = colourGrid;
document.body.dataset.ready = "true";
