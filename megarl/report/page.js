"use strict";
const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#ef4444", "#94a3b8"];
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [360, 150, 48, 10, 10, 20];

// Children that are strings become text nodes, so nothing in a run is ever parsed as markup.
function make(tag, attributes, ...children) {
  const svg = ["svg", "line", "path", "circle", "text"].includes(tag);
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

function short(value) {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(size < 1000 ? 3 : 6)));
}

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

const range = (values) => values.reduce(([low, high], x) => [Math.min(low, x), Math.max(high, x)], [Infinity, -Infinity]);

// Each line is [label, points]. Stacked ones must have the same steps.
function chart(title, given, stacked = false) {
  const lines = given.filter(([, points]) => points && points.length);
  if (!lines.length) return;
  let below = lines[0][1].map(() => 0);
  const drawn = lines.map(([, points]) => {
    if (stacked) below = points.map(([, value], index) => below[index] + value);
    return stacked ? points.map(([step], index) => [step, below[index]]) : points;
  });
  const [first, last] = range(drawn.flat().map(([step]) => step));
  const [low, high] = range([0, ...drawn.flat().map(([, value]) => value)]);
  const levels = ticks(low, high > low ? high : 1, 4);
  const x = (step) => LEFT + (WIDTH - LEFT - RIGHT) * (last > first ? (step - first) / (last - first) : 0.5);
  const y = (value) => HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * (value - levels[0])) / (levels.at(-1) - levels[0]);

  const svg = make("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of levels) {
    svg.append(make("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }));
    svg.append(make("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, short(level)));
  }
  for (const step of ticks(first, last, 5, 1).filter((own) => own >= first && own <= last)) {
    svg.append(make("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, String(step)));
  }
  for (const [index, points] of [...drawn.entries()].reverse()) {
    const colour = COLOURS[index % COLOURS.length];
    const path = "M" + points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L");
    const area = { d: `${path}V${y(0)}H${x(first)}Z`, fill: colour };
    svg.append(make("path", stacked ? area : { d: path, fill: "none", stroke: colour, "stroke-width": 1.6 }));
    for (const [step, value] of points.length <= (stacked ? 1 : 30) ? points : []) {
      svg.append(make("circle", { cx: x(step), cy: y(value), r: 2.4, fill: colour }));
    }
  }

  const [where, legend] = [make("span", {}), make("div", { class: "legend" })];
  function show(step) {
    const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
    where.textContent = `step ${step}`;
    legend.replaceChildren(...lines.map(([label, points], index) => {
      const [at, value] = nearest(points);
      const swatch = make("i", { style: `background: ${COLOURS[index % COLOURS.length]}` });
      return make("span", {}, swatch, `${label} ${short(value)}${at === step ? "" : ` (step ${at})`}`);
    }));
  }
  svg.addEventListener("pointermove", (event) => {
    const share = ((event.clientX - svg.getBoundingClientRect().left) * WIDTH) / svg.clientWidth;
    show(Math.round(first + (last - first) * Math.min(Math.max((share - LEFT) / (WIDTH - LEFT - RIGHT), 0), 1)));
  });
  svg.addEventListener("pointerleave", () => show(last));
  show(last);
  byId("charts").append(make("figure", {}, make("figcaption", {}, title, where), svg, legend));
}

function timeShares() {
  const steps = run.series["timing_s/step"] || [];
  const PHASES = {
    gen: "generating", ref: "reference", values: "values", update_critic: "critic", update_actor: "actor",
    update_weights: "sync", save_checkpoint: "saving", testing: "validating",
  };
  const parts = Object.entries(PHASES).filter(([name]) => run.series[`timing_s/${name}`]).map(([name, label]) => {
    const seconds = new Map(run.series[`timing_s/${name}`]);
    return [label, steps.map(([step]) => [step, seconds.get(step) || 0])];
  });
  const inside = parts.filter(([label]) => label !== PHASES.testing); // a step's time leaves validation out
  const rest = steps.map(([step, all], i) => [step, Math.max(inside.reduce((left, [, own]) => left - own[i][1], all), 0)]);
  return [...parts, ["other", rest]];
}

function drawCharts() {
  const pick = (names) => Object.entries(names).map(([label, name]) => [label, run.series[name]]);
  const validation = Object.keys(run.series).map((name) => name.match(/^val-core\/(.*)\/reward\/mean@\d+$/s)).filter(Boolean);
  chart("Reward", [...pick({ training: "critic/score/mean" }), ...validation.map((m) => [`val ${m[1]}`, run.series[m[0]]])]);
  chart("Loss", pick({ training: "train/loss", val: "val/loss" }));
  chart("Response length, in tokens", pick({ mean: "response_length/mean", max: "response_length/max" }));
  chart("Entropy", pick({ actor: "actor/entropy" }));
  chart("KL to the reference", pick({ "per token": "actor/kl" }));
  chart("Engine-trainer gap, in log-probs", pick({
    mean: "training/rollout_log_probs_diff_mean", max: "training/rollout_log_probs_diff_max",
  }));
  chart("Gradient norm", pick({ actor: "actor/grad_norm", critic: "critic/grad_norm" }));
  chart("Value loss", pick({ critic: "critic/vf_loss" }));
  chart("Where the time went, in seconds", timeShares(), true);
}

// An image's mark becomes its thumbnail, if the report has that.
function withImages(text) {
  return text.split(/(<image:\w+>)/).map((part) => {
    const name = part.match(/^<image:(\w+)>$/)?.[1];
    return name && Object.hasOwn(run.images, name) ? make("img", { src: `data:image/jpeg;base64,${run.images[name]}`, alt: part }) : part;
  });
}

function turnNode(turn) {
  const block = (kind, text) => text && make("pre", { class: kind }, ...(turn.role === "assistant" ? [text] : withImages(text)));
  return make(
    "div", { class: turn.role === "assistant" ? "turn model" : "turn" }, make("div", { class: "role" }, turn.role),
    block("reasoning", turn.reasoning_content), block("content", turn.content), ...turn.calls.map((own) => block("call", own)),
  );
}

function sampleNode(row, index) {
  const spoken = row.turns.filter((turn) => turn.role === "assistant");
  const calls = spoken.flatMap((turn) => turn.calls).length;
  const labels = [row.data_source, row.group && `group ${row.group}`, row.finish];
  labels.push(spoken.length > 1 && `${spoken.length} turns`, calls && `${calls} call(s)`);
  const summary = make(
    "summary", {}, make("b", {}, row.reward === null ? "failed" : short(row.reward)),
    make("span", { class: "role" }, labels.filter(Boolean).join(" · ")), make("bdi", {}, spoken.at(-1)?.content.slice(0, 200)),
  );
  const failure = row.failure && make("pre", { class: "failure" }, row.failure);
  return make("details", index ? { class: "sample" } : { class: "sample", open: "" }, summary, failure, ...row.turns.map(turnNode));
}

function showSamples() {
  const file = run.samples[byId("step").value];
  const [lowest, highest] = ["lowest", "highest"].map((id) => byId(id).valueAsNumber);
  const [search, order] = [byId("search").value.toLowerCase(), Number(byId("order").value)];
  const inRange = (x) => (x === null ? isNaN(lowest) && isNaN(highest) : !(x < lowest || x > highest));
  const textOf = (row) => [row.failure, ...row.turns.flatMap((t) => [t.content, t.reasoning_content, ...t.calls])].join("\n");
  const rows = file.rows.filter((row) => inRange(row.reward) && textOf(row).toLowerCase().includes(search));
  rows.sort((a, b) => order * ((a.reward ?? -1e300) - (b.reward ?? -1e300)));
  const rest = file.count > file.rows.length ? `; samples/${file.split}_${file.step}.jsonl has all ${file.count}` : "";
  byId("count").value = `${rows.length} of ${file.rows.length}${rest}`;
  byId("samples").replaceChildren(...rows.map(sampleNode));
}

function describeRun() {
  const steps = run.series["timing_s/step"] || [];
  const seconds = [...steps, ...(run.series["timing_s/testing"] || [])].reduce((sum, [, own]) => sum + own, 0);
  const time = seconds < 120 ? `${short(seconds)} s` : seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;
  document.title = `${run.name} · megarl`;
  byId("name").textContent = run.name;
  byId("summary").textContent = (steps.length ? `${steps.length} step(s) in ${time}. ` : "")
    + (run.trouble.length ? `${run.trouble.length} warning(s).` : "No known kind of trouble shows in the metrics.");
  byId("recipe").textContent = run.recipe;
  for (const { title, finding, advice } of run.trouble) {
    byId("trouble").append(make("div", { class: "warning" }, make("strong", {}, title), finding, make("p", {}, advice)));
  }
}

describeRun();
drawCharts();
byId("browser").hidden = !run.samples.length;
if (run.samples.length) {
  byId("step").append(...run.samples.map((own, index) => make("option", { value: index }, `${own.split} ${own.step}`)));
  byId("step").value = Math.max(run.samples.findLastIndex((own) => own.split === "train"), 0);
  document.querySelector(".filters").addEventListener("input", showSamples);
  showSamples();
}
