// The browser of samples: as a list, as groups side by side, or as one validation prompt across the steps.

// An image's mark becomes its thumbnail, if the report has that.
function withImages(run, text) {
  return text.split(/(<image:\w+>)/).map((part) => {
    const name = part.match(/^<image:(\w+)>$/)?.[1];
    return name && Object.hasOwn(run.images, name) ? make("img", { src: `data:image/jpeg;base64,${run.images[name]}`, alt: part }) : part;
  });
}

function turnNode(run, turn) {
  const spoken = turn.role === "assistant";
  const block = (kind, text) => text && make("pre", { class: kind }, ...(spoken ? [text] : withImages(run, text)));
  return make(
    "div", { class: spoken ? "turn model" : "turn" }, make("div", { class: "role" }, turn.role),
    block("reasoning", turn.reasoning_content), block("content", turn.content), ...turn.calls.map((call) => block("call", call)),
  );
}

const fact = (name, text) => text && make("div", { class: "fact" }, make("span", {}, name), make("pre", {}, text));
const rowFacts = (row) => [fact("ground truth", row.ground_truth), fact("extra info", row.extra_info)];
const rewardText = (row) => (row.reward !== null ? short(row.reward) : row.failure ? "failed" : "unscored");
const advantageText = (row) => row.advantage !== null && `advantage ${row.advantage > 0 ? "+" : ""}${short(row.advantage)}`;

function scoreFacts(row) {
  return [
    row.failure && make("pre", { class: "failure" }, row.failure),
    fact("parts", row.parts.map(([name, value]) => `${name} ${short(value)}`).join(", ")),
    fact("turn rewards", row.turn_rewards.map(short).join(", ")),
  ];
}

function listNode(run, row, index) {
  const spoken = row.turns.filter((turn) => turn.role === "assistant");
  const calls = spoken.flatMap((turn) => turn.calls).length;
  const labels = [row.data_source, row.group && `group ${row.group}`, advantageText(row), row.finish];
  labels.push(spoken.length > 1 && `${spoken.length} turns`, calls && `${calls} call(s)`);
  const summary = make(
    "summary", {}, make("b", {}, rewardText(row)),
    make("span", { class: "role" }, labels.filter(Boolean).join(" · ")), make("bdi", {}, spoken.at(-1)?.content.slice(0, 200)),
  );
  return make(
    "details", index ? { class: "sample" } : { class: "sample", open: "" }, summary,
    ...row.turns.map((turn) => turnNode(run, turn)), ...rowFacts(row), ...scoreFacts(row),
  );
}

// The turns that all rows begin with, up to the last one that is not the model's.
function sharedTurns(rows) {
  const differs = (turn, index) => rows.some((row) => JSON.stringify(row.turns[index]) !== JSON.stringify(turn));
  const turns = rows[0].turns;
  const end = turns.findIndex((turn, index) => differs(turn, index) || (turn.role === "assistant" && rows.length === 1));
  const shared = end < 0 ? turns : turns.slice(0, end);
  return shared.slice(0, shared.findLastIndex((turn) => turn.role !== "assistant") + 1);
}

// The answers to one prompt, side by side under it. Only an open group is built, since a step may have many.
function groupNode(run, rows, heading, isOpen) {
  const shared = sharedTurns(rows);
  const rewards = rows.map((row) => row.reward).filter((reward) => reward !== null);
  const mean = rewards.length && `mean reward ${short(rewards.reduce((a, b) => a + b) / rewards.length)}`;
  const labels = [heading, rows[0].data_source, `${rows.length} answer(s)`, mean].filter(Boolean).join(" · ");
  const node = make("details", { class: "group" }, make("summary", {}, make("span", { class: "role" }, labels), make("bdi", {}, questionOf(rows[0]))));
  const answer = (row) => make(
    "div", { class: `answer ${row.advantage > 0 ? "better" : row.advantage < 0 ? "worse" : ""}` },
    make("header", {}, make("b", {}, rewardText(row)), [row.when, advantageText(row), row.finish].filter(Boolean).join(" · ")),
    ...scoreFacts(row), ...row.turns.slice(shared.length).map((turn) => turnNode(run, turn)),
  );
  function fill() {
    if (node.children.length > 1) return;
    const prompt = [...shared.map((turn) => turnNode(run, turn)), ...rowFacts(rows[0])];
    node.append(make("div", {}, ...prompt, make("div", { class: "answers" }, ...rows.map(answer))));
  }
  node.addEventListener("toggle", fill);
  if ((node.open = isOpen)) fill();
  return node;
}

// Prompts tend to share their beginning, so their end tells them apart.
function questionOf(row) {
  const asked = row.turns.find((turn) => turn.role === "user") ?? row.turns[0];
  return (asked?.content ?? "").replace(/\s+/g, " ").slice(-110);
}

function groupsOf(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) groups.set(keyOf(row), [...(groups.get(keyOf(row)) || []), row]);
  return [...groups.values()];
}

function filtered(rows) {
  const [lowest, highest] = ["lowest", "highest"].map((id) => byId(id).valueAsNumber);
  const [search, order] = [byId("search").value.toLowerCase(), Number(byId("order").value)];
  const inRange = (x) => (x === null ? isNaN(lowest) && isNaN(highest) : !(x < lowest || x > highest));
  const textOf = (row) => [row.failure, row.ground_truth, row.data_source, ...row.turns.flatMap((t) => [t.content, t.reasoning_content, ...t.calls])].join("\n");
  const kept = rows.filter((row) => inRange(row.reward) && (!search || textOf(row).toLowerCase().includes(search)));
  return kept.sort((a, b) => order * ((a.reward ?? -1e300) - (b.reward ?? -1e300)));
}

function showStep(run, asGroups) {
  const file = run.samples[byId("step").value];
  const rows = filtered(file.rows);
  const rest = file.count > file.rows.length ? `; samples/${file.split}_${file.step}.jsonl has all ${file.count}` : "";
  byId("count").value = `${rows.length} of ${file.rows.length}${rest}`;
  if (!asGroups) return rows.map((row, index) => listNode(run, row, index));
  return groupsOf(rows, (row) => row.group).map((group, index) => groupNode(run, group, `group ${group[0].group}`, !index));
}

// A validation prompt's group is its row in the data, which a resume may have changed, so the text must match too.
function showAcrossSteps(run) {
  const files = run.samples.filter((file) => file.split === "val");
  const all = files.flatMap((file) => file.rows.map((row) => ({ ...row, when: `step ${file.step}` })));
  const prompts = groupsOf(filtered(all), (row) => `${row.group} ${questionOf(row)}`);
  byId("count").value = `${prompts.length} prompt(s) in ${files.length} validation(s)`;
  return prompts.map((rows, index) => groupNode(run, rows, `prompt ${rows[0].group}`, !index));
}

function showSamples(run) {
  const view = byId("view").value;
  byId("step").disabled = view === "across";
  byId("samples").replaceChildren(...(view === "across" ? showAcrossSteps(run) : showStep(run, view === "groups")));
}

function listSteps(run) {
  byId("step").replaceChildren(...run.samples.map((file, index) => make("option", { value: index }, `${file.split} ${file.step}`)));
  byId("step").value = Math.max(run.samples.findLastIndex((file) => file.split === "train"), 0);
}

function startBrowser(runs) {
  const sampled = runs.filter((run) => run.samples.length);
  byId("browser").hidden = !sampled.length;
  if (!sampled.length) return;
  const chosen = () => sampled[byId("run").value];
  byId("run").append(...sampled.map((run, index) => make("option", { value: index }, run.name)));
  byId("run").parentElement.hidden = runs.length < 2;
  byId("browser").addEventListener("input", (event) => {
    if (event.target.id === "run") listSteps(chosen());
    showSamples(chosen());
  });
  listSteps(chosen());
  showSamples(chosen());
}
