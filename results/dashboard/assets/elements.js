// Building elements. Strings become text nodes, never markup, and a child that is not a node or a string is left out.

const $ = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child instanceof Node || typeof child === "string");

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present(children));
  return node;
}

const span = (className, ...children) => element("span", { className }, children);
const div = (className, ...children) => element("div", { className }, children);
const heading = (...children) => element("h1", {}, children);
const note = (...children) => element("p", { className: "note" }, children);
const card = (title, ...children) => div("card", title ? element("h2", {}, title) : null, children);
const notice = (className, ...children) => element("p", { className: `notice ${className}` }, children);
const tile = (title, figure, remark) => div("tile", span("note", title), element("b", {}, figure), span("note", remark));

// For the page's own sentences, whose commands are between backticks.
const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

// The colour follows the digits shown, so 1.00× is neither a win nor a loss.
const tone = (value) => (value == null || ratio(value) === "1.00×" ? "even" : value > 1 ? "win" : "loss");
const toned = (value) => (value == null ? "" : span(tone(value), ratio(value)));

// Each choice is [value, label].
function fillSelect(select, choices, chosen, onChoice) {
  select.replaceChildren(...choices.map(([, label]) => element("option", {}, label)));
  select.selectedIndex = choices.findIndex(([value]) => value === chosen);
  select.onchange = () => onChoice(choices[select.selectedIndex][0]);
  return select;
}
