// All that the reader has chosen is in the URL's fragment, so that Back, a reload and a link give the same view.

const chosen = () => new URLSearchParams(location.hash.slice(1));
const OF_ONE_VIEW = { sort: null, rows: null };
let typing = false;

// The present address with these changes; null removes a choice.
function address(changes) {
  const choices = chosen();
  const leavesView = "view" in changes && changes.view !== choices.get("view");
  for (const [name, value] of Object.entries({ ...(leavesView && OF_ONE_VIEW), ...changes })) {
    if (value == null) choices.delete(name);
    else choices.set(name, value);
  }
  return `#${choices}`;
}

// A run of keystrokes is one step of the history.
function go(changes, { typed = false } = {}) {
  history[typed && typing ? "replaceState" : "pushState"](null, "", address(changes));
  typing = typed;
  showPage();
}

const link = (changes, ...children) => element("a", { href: address(changes) }, children);

addEventListener("popstate", () => {
  typing = false;
  showPage();
});
