import { html, number, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [300, 130, 40, 294, 6, 112];

// Returns axis ticks at round values, the first at or below `low` and the last at or above `high`.
function ticks(low, high) {
  const rough = (high - low || Math.abs(high) || 1) / 3;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.max(2, Math.ceil(high / gap) - first + 1) }, (_, index) => (first + index) * gap);
}

function chart({ title, history, low, high, draw, describe, onPick, legend }) {
  const { steps, step: last, events } = history;
  const levels = ticks(low, high);
  const x = (step) => LEFT + ((step - 0.5) / last) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (BOTTOM - TOP);
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} by step` },
    levels.map((level) => svg("line", { class: "grid", x1: LEFT, x2: RIGHT, y1: y(level), y2: y(level) })),
    levels.map((level) => svg("text", { x: LEFT - 5, y: y(level) + 3, "text-anchor": "end" }, number(level))),
    ticks(0, last)
      .filter((step) => Number.isInteger(step) && step > 0 && step <= last)
      .map((step) => svg("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, number(step))),
    draw(x, y),
    events.map(({ step, kind, text }) => {
      const at = x(Math.min(step, last + 1) - 0.5);
      return svg("line", { class: `mark ${kind}`, x1: at, x2: at, y1: TOP, y2: BOTTOM }, svg("title", {}, text));
    }),
  );
  const reading = html("output", {}, describe(steps.length - 1));
  const pointed = (event) => {
    const box = picture.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * WIDTH - LEFT) / (RIGHT - LEFT);
    return Math.max(0, Math.min(steps.length - 1, Math.floor(share * steps.length)));
  };
  picture.onpointermove = (event) => (reading.value = `step ${steps[pointed(event)]}: ${describe(pointed(event))}`);
  picture.onpointerleave = () => (reading.value = describe(steps.length - 1));
  picture.onpointerdown = (event) => onPick(steps[pointed(event)]);
  return html("figure", { class: "card" }, html("figcaption", {}, html("h2", {}, title), reading), picture, legend);
}

export function curve(title, values, history, onPick) {
  const known = values.flatMap((value, index) => (value === null ? [] : [[history.steps[index], value]]));
  const heights = known.map(([, value]) => value);
  const draw = (x, y) => [
    svg("polyline", { class: "curve", points: known.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
    svg("circle", { class: "dot", r: 2.5, cx: x(known.at(-1)[0]), cy: y(known.at(-1)[1]) }),
  ];
  const describe = (index) => number(values[index]);
  return chart({ title, history, low: Math.min(...heights), high: Math.max(...heights), draw, describe, onPick });
}

export function timeSplit(history, onPick) {
  const names = Object.keys(history.time[0]);
  const totals = history.time.map((parts) => Object.values(parts).reduce((a, b) => a + b));
  // A step that waited for an engine to start would flatten all the others, so it is cut off.
  const high = Math.min(Math.max(...totals), 2 * [...totals].sort((a, b) => a - b)[Math.floor(totals.length * 0.75)]);
  const width = (RIGHT - LEFT) / totals.length;
  const draw = (x, y) =>
    history.time.flatMap((parts, index) => {
      let sum = 0;
      return names.map((name, part) => {
        const [bottom, top] = [sum, (sum += parts[name])].map((level) => Math.max(TOP, y(level)));
        const place = { x: LEFT + index * width, width: width > 4 ? width - 1 : width, y: top, height: bottom - top };
        return svg("rect", { class: `part${part}`, ...place }, svg("title", {}, `${name}: ${number(parts[name])} s`));
      });
    });
  const legend = html("div", { class: "legend" }, names.map((name, part) => html("span", { class: `part${part}` }, name)));
  const describe = (index) => `${number(totals[index])} s`;
  return chart({ title: "Where a step's time goes", history, low: 0, high, draw, describe, onPick, legend });
}
