// The page as a whole: its heading, warnings and recipes, and the reloading of a running job's report.
const RELOAD_SECONDS = 30;
const data = JSON.parse(byId("data").textContent);
const runs = [data, ...data.others];

function summaryOf(run) {
  const steps = run.series["timing_s/step"] || [];
  const seconds = [...steps, ...(run.series["timing_s/testing"] || [])].reduce((sum, [, taken]) => sum + taken, 0);
  const [size, unit] = timeUnit(seconds);
  return (steps.length ? `${steps.length} step(s) in ${short(seconds / size)} ${unit}. ` : "")
    + (run.trouble.length ? `${run.trouble.length} warning(s).` : "No known kind of trouble shows in the metrics.");
}

function describeRuns() {
  const several = runs.length > 1;
  const name = several ? `${runs.length} runs` : data.name;
  document.title = `${name} · megarl`;
  byId("name").textContent = name;
  for (const [index, run] of runs.entries()) {
    const whose = several ? `${run.name}: ` : "";
    byId("summary").append(make("p", {}, several && swatch(index), whose + summaryOf(run)));
    for (const { title, finding, advice } of run.trouble) {
      byId("trouble").append(make("div", { class: "warning" }, make("strong", {}, whose + title), finding, make("p", {}, advice)));
    }
    const title = make("summary", {}, several ? `Recipe of ${run.name}` : "Recipe");
    byId("recipes").append(make("details", {}, title, make("pre", index ? {} : { id: "recipe" }, run.recipe)));
  }
}

function listDifferences() {
  byId("differences").hidden = false;
  const heading = make("tr", {}, make("th", {}, "Key"), ...runs.map((run, index) => make("th", {}, swatch(index), run.name)));
  const rows = data.differences.map(([key, values]) => make("tr", {}, ...[key, ...values].map((text) => make("td", {}, text))));
  byId("differences").append(rows.length ? make("table", {}, heading, ...rows) : make("p", {}, "The recipes differ in nothing but run.dir."));
}

// Reloading would undo what a reader has chosen, so it stops as soon as they choose anything.
function keepFresh() {
  byId("live").hidden = false;
  byId("written").textContent = new Date(data.running_at * 1000).toLocaleString();
  for (const id of ["browser", "axis", "recipes"]) {
    for (const event of ["click", "input"]) byId(id).addEventListener(event, () => (byId("reload").checked = false));
  }
  setInterval(() => byId("reload").checked && location.reload(), RELOAD_SECONDS * 1000);
}

describeRuns();
if (runs.length > 1) listDifferences();
if (data.running_at) keepFresh();
byId("axis").addEventListener("input", () => drawCharts(runs));
drawCharts(runs);
startBrowser(runs);
