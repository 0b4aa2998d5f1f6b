// Draws the whole page from the address. Every control changes the address and nothing else.

let shownView = null;

const lacking = (kind, id) => notice("", `This page has no ${kind} “${id}”, so it shows another.`);

function showHeader(scope, views, view) {
  $("views").replaceChildren(...views.map((each) => Object.assign(link({ view: each.name }, each.title), { ariaCurrent: each === view ? "page" : null })));
  $("views").querySelector("[aria-current]").scrollIntoView({ block: "nearest", inline: "nearest" });
  $("run").hidden = !scope.run || view.name === "models"; // which has a menu of its own
  fillSelect($("run"), DATA.runs.map((run) => [run, run.name]), scope.run, (run) => go(opening(run)));
  document.title = facts(view.title, view.ofRun && scope.run?.label, "Tilewright");
}

function methodOf(run) {
  const versions = Object.entries(run.versions).map((pair) => pair.join(" "));
  return [element("p", {}, run.method), element("p", {}, facts(run.gpu, `${moment(run.measured_at)} UTC`, ...versions))];
}

function contentOf(view, scope) {
  if (!view.ofRun || !scope.run || scope.rows.length) return view.show(scope);
  return scope.run.rows.length ? [heading("No problem matches these filters"), note(link(NO_FILTERS, "Clear them"))] : heading("This run is empty");
}

// Drawing a view again must not cost the reader their place in it.
function keepingPlace(draw) {
  const scrollers = () => [document.scrollingElement, ...document.querySelectorAll(".scroll")];
  const places = scrollers().map((node) => [node.scrollLeft, node.scrollTop]), focused = document.activeElement.id;
  draw();
  scrollers().forEach((node, index) => node.scrollTo(...(places[index] ?? [0, 0])));
  $(focused)?.focus({ preventScroll: true });
}

function showPage() {
  const runId = chosen().get("run"), run = DATA.runs.find(({ id }) => id === runId) ?? DATA.runs[0];
  const scope = { run, rows: run ? filteredRows(run) : [] };
  const views = VIEWS.filter((view) => view.applies(scope));
  const view = views.find(({ name }) => name === (chosen().get("view") ?? DATA.first_view)) ?? views[0];
  const ofRun = view.ofRun && run;

  function draw() {
    showHeader(scope, views, view);
    $("filters").hidden = !ofRun;
    if (ofRun) showFilters(scope);
    eraseCharts();
    $("view").replaceChildren(...present([run && runId != null && runId !== run.id && lacking("run", runId), contentOf(view, scope)]));
    $("view").dataset.name = view.name;
    $("method").replaceChildren(...(ofRun ? methodOf(run) : []));
    drawCharts();
  }

  if (view === shownView) keepingPlace(draw);
  else {
    scrollTo(0, 0);
    draw();
  }
  shownView = view;
}

matchMedia("(prefers-color-scheme: dark)").onchange = showPage; // charts hold their colours by value
showPage();
