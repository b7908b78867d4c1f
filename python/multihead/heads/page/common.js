// The report's data, and the helpers that the other scripts share.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
report.heads.forEach((head, index) => {
  Object.assign(head, { index, name: `${head.layer}.${head.head}` });
});

const PLAIN = "#5b4bc4";
const kindOf = (label) => report.kinds.find((kind) => kind.label === label);
const colourOfScore = (score) => report.kinds.find((kind) => kind.score === score)?.colour ?? PLAIN;
const colourOfHead = (head) => kindOf(head.labels[0])?.colour ?? PLAIN;
const spoken = (name) => name.replace("subject_verb", "subject–verb");
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

// Children are nodes or plain strings, so no text is ever read as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// The style sheet mixes `colour` into the node's background by `share`.
function tint(node, colour, share = 1) {
  if (colour) node.style.setProperty("--accent", colour);
  node.style.setProperty("--share", percent(Math.min(Math.max(share, 0), 1)));
  return node;
}

function press(buttons, chosen) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
}
