// Building elements, and formatting numbers.
const byId = (id) => document.getElementById(id);
const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#ef4444", "#94a3b8"];
const colourOf = (index) => COLOURS[index] ?? `hsl(${(index * 137) % 360} 55% 50%)`;

// Children that are strings become text nodes, so nothing in a run is ever parsed as markup.
function make(tag, attributes, ...children) {
  const svg = ["svg", "line", "path", "circle", "text"].includes(tag);
  const node = svg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

const swatch = (index) => make("i", { class: "swatch", style: `background: ${colourOf(index)}` });

function short(value) {
  if (value === null) return "none";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(size < 1000 ? 3 : 6)));
}

// The unit, as [seconds, name], in which so long a time reads best.
const timeUnit = (seconds) => (seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"]);
