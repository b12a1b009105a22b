// The charts of one run, or of several runs laid over each other.
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [360, 150, 48, 14, 10, 20];
const MOST_POINTS = 4 * WIDTH;

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

const range = (values) => values.reduce(([low, high], x) => [Math.min(low, x), Math.max(high, x)], [Infinity, -Infinity]);

// A long line keeps the lowest and the highest point of each stretch, so that no spike is lost.
function thinned(points) {
  if (points.length <= MOST_POINTS) return points;
  const [size, kept] = [Math.ceil((2 * points.length) / MOST_POINTS), [points[0]]];
  for (let start = 0; start < points.length; start += size) {
    const sorted = points.slice(start, start + size).sort((a, b) => a[1] - b[1]);
    kept.push(...[sorted[0], sorted.at(-1)].sort((a, b) => a[0] - b[0]));
  }
  return [...kept, points.at(-1)];
}

// Each line is {label, points, colour}. Stacked ones must have the same places on the axis.
function chart(title, given, axis, stacked = false) {
  const lines = given.filter(({ points }) => points.length).map((line, index) => ({ colour: index, ...line }));
  if (!lines.length) return;
  let below = lines[0].points.map(() => 0);
  const drawn = lines.map(({ points }) => {
    if (stacked) below = points.map(([, value], index) => below[index] + value);
    return thinned(stacked ? points.map(([at], index) => [at, below[index]]) : points);
  });
  const [first, last] = range(drawn.flat().map(([at]) => at));
  const [low, high] = range([0, ...drawn.flat().map(([, value]) => value)]);
  const levels = ticks(low, high > low ? high : 1, 4);
  const x = (at) => LEFT + (WIDTH - LEFT - RIGHT) * (last > first ? (at - first) / (last - first) : 0.5);
  const y = (value) => HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * (value - levels[0])) / (levels.at(-1) - levels[0]);

  const svg = make("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title });
  for (const level of levels) {
    svg.append(make("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }));
    svg.append(make("text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, short(level)));
  }
  for (const at of ticks(first, last, 5, axis.finest).filter((tick) => tick >= first && tick <= last)) {
    svg.append(make("text", { x: x(at), y: HEIGHT - 4, "text-anchor": "middle" }, short(at)));
  }
  for (const [index, points] of [...drawn.entries()].reverse()) {
    const colour = colourOf(lines[index].colour);
    const path = "M" + points.map(([at, value]) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`).join("L");
    const area = { d: `${path}V${y(0)}H${x(first)}Z`, fill: colour };
    svg.append(make("path", stacked ? area : { d: path, fill: "none", stroke: colour, "stroke-width": 1.6 }));
    for (const [at, value] of points.length <= (stacked ? 1 : 30) ? points : []) {
      svg.append(make("circle", { cx: x(at), cy: y(value), r: 2.4, fill: colour }));
    }
  }

  const [where, legend] = [make("span", {}), make("div", { class: "legend" })];
  function show(wanted) {
    const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - wanted) < Math.abs(a[0] - wanted) ? b : a));
    where.textContent = axis.name(wanted);
    legend.replaceChildren(...lines.map(({ label, points, colour }) => {
      const [at, value] = nearest(points);
      const elsewhere = axis.name(at) === axis.name(wanted) ? "" : ` (${axis.name(at)})`;
      return make("span", {}, swatch(colour), `${label} ${short(value)}${elsewhere}`);
    }));
  }
  svg.addEventListener("pointermove", (event) => {
    const share = ((event.clientX - svg.getBoundingClientRect().left) * WIDTH) / svg.clientWidth;
    const at = first + (last - first) * Math.min(Math.max((share - LEFT) / (WIDTH - LEFT - RIGHT), 0), 1);
    show(Math.round(at / axis.finest) * axis.finest);
  });
  svg.addEventListener("pointerleave", () => show(last));
  show(last);
  byId("charts").append(make("figure", {}, make("figcaption", {}, title, where), svg, legend));
}

// The seconds that a run had spent in training steps by the end of each step. Validation is left out.
function clockOf(run) {
  let seconds = 0;
  return new Map((run.series["timing_s/step"] || []).map(([step, taken]) => [step, (seconds += taken)]));
}

// An axis places a run's points, names a place, and has a finest difference that is worth showing.
const STEP_AXIS = { finest: 1, name: (step) => `step ${step}`, place: (_, points) => points };

function timeAxis(runs) {
  const clocks = new Map(runs.map((run) => [run, clockOf(run)]));
  const [size, unit] = timeUnit(range([0, ...[...clocks.values()].flatMap((clock) => [...clock.values()])])[1]);
  function place(run, points) {
    let seconds = 0;
    return points.map(([step, value]) => [(seconds = clocks.get(run).get(step) ?? seconds) / size, value]);
  }
  return { finest: 0.001, name: (at) => `${short(at)} ${unit}`, place };
}

function timeShares(run) {
  const steps = run.series["timing_s/step"] || [];
  const PHASES = {
    gen: "generating", ref: "reference", teacher: "teacher", values: "values", update_critic: "critic",
    update_actor: "actor", update_weights: "sync", save_checkpoint: "saving", testing: "validating",
  };
  const parts = Object.entries(PHASES).filter(([name]) => run.series[`timing_s/${name}`]).map(([name, label]) => {
    const seconds = new Map(run.series[`timing_s/${name}`]);
    return [label, steps.map(([step]) => [step, seconds.get(step) || 0])];
  });
  const inside = parts.filter(([label]) => label !== PHASES.testing); // a step's time leaves validation out
  const rest = steps.map(([step, all], i) => [step, Math.max(inside.reduce((left, [, points]) => left - points[i][1], all), 0)]);
  return [...parts, ["other", rest]];
}

// Each chart of a run, as [title, [[label, metric], ...]].
function chartsOf(run) {
  const matching = (pattern, prefix = "") => Object.keys(run.series).map((name) => name.match(pattern))
    .filter(Boolean).map((match) => [prefix + match[1], match[0]]);
  const validation = (name) => matching(new RegExp(`^val-core/(.*)/${name}/mean@\\d+$`, "s"), "val ");
  const gap = "training/rollout_log_probs_diff";
  return [
    ["Reward", [["training", "critic/score/mean"], ...validation("reward")]],
    ["Parts of the reward", matching(/^reward\/(.*)\/mean$/s)],
    ["Parts of the reward in validation", matching(/^val-aux\/(.*)\/mean@\d+$/s)],
    ["Loss", [["training", "train/loss"], ["val", "val/loss"]]],
    ["Accuracy", [["training", "train/accuracy"], ["val", "val/accuracy"]]],
    ["KL to the teacher", [["training", "actor/teacher_kl"], ...validation("teacher_kl")]],
    ["Response length, in tokens", [["mean", "response_length/mean"], ["max", "response_length/max"]]],
    ["Entropy", [["actor", "actor/entropy"]]],
    ["KL to the reference", [["per token", "actor/kl"]]],
    ["Engine-trainer gap, in log-probs", [["mean", `${gap}_mean`], ["max", `${gap}_max`]]],
    ["Gradient norm", [["actor", "actor/grad_norm"], ["critic", "critic/grad_norm"]]],
    ["Value loss", [["critic", "critic/vf_loss"]]],
  ];
}

function drawRun(run, axis) {
  const line = (label, points) => ({ label, points: axis.place(run, points || []) });
  for (const [title, metrics] of chartsOf(run)) {
    chart(title, metrics.map(([label, name]) => line(label, run.series[name])), axis);
  }
  chart("Where the time went, in seconds", timeShares(run).map((share) => line(...share)), axis, true);
}

// Each line of a run's charts becomes a chart of its own, in which every run keeps one colour.
function drawComparison(runs, axis) {
  const kinds = new Map();
  for (const [colour, run] of runs.entries()) {
    for (const [title, metrics] of [...chartsOf(run), ["Time, in seconds", [["step", "timing_s/step"]]]]) {
      if (!kinds.has(title)) kinds.set(title, new Map());
      for (const [label, name] of metrics.filter(([kind]) => kind !== "max")) {
        const line = { label: run.name, colour, points: axis.place(run, run.series[name] || []) };
        kinds.get(title).set(label, [...(kinds.get(title).get(label) || []), line]);
      }
    }
  }
  for (const [title, labels] of kinds) {
    for (const [label, lines] of labels) chart(`${title}: ${label}`, lines, axis);
  }
}

function drawCharts(runs) {
  const axis = byId("axis").value === "time" ? timeAxis(runs) : STEP_AXIS;
  byId("charts").replaceChildren();
  if (runs.length > 1) drawComparison(runs, axis);
  else drawRun(runs[0], axis);
}
