"use strict";
// Elements, and the blocks that are drawn: line charts and histograms. Text only ever becomes text nodes.

const chosen = new Map(); // what the reader has toggled, which outlives a newer version of the page

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const colour = (n) => (n < 8 ? `var(--c${n})` : `hsl(${(n * 137.5) % 360} 55% 52%)`);
const key = (n) => el("i", { class: "key", style: `background:${colour(n)}` });
const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);

function short(value, digits = 5) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en", size >= 1e3 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

function tickText(value) {
  const [scale, suffix] = [[1e6, "M"], [1e3, "k"]].find(([own]) => Math.abs(value) >= own) ?? [];
  return scale && Math.abs(value) < 1e9 ? short(value / scale) + suffix : short(value);
}

function ticks(low, high, count, smallest = 0) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, smallest), first = Math.ceil(low / step);
  return Array.from({ length: Math.min(Math.floor(high / step) - first + 1, 12) }, (_, n) => (first + n) * step || 0);
}

// Axes in `host`. Gives the drawing, and the functions from values to its pixels.
function axes(host, [x0, x1], [y0, y1], { across, isLog = false, whole = false, margin = 0.06 }) {
  const width = host.clientWidth, height = 210, [left, right, top, bottom] = [46, width - 8, 8, height - 34];
  const lift = isLog ? Math.log10 : (v) => v, flat = Math.abs(lift(y1)) * 0.05 || 0.5;
  const span = lift(y1) - lift(y0), pad = span > 1e-9 * flat ? span * margin : flat;
  const [low, high] = [lift(y0) - pad, lift(y1) + pad];
  if (x0 === x1) [x0, x1] = [x0 - 1, x1 + 1];
  const x = (v) => left + ((v - x0) / (x1 - x0)) * (right - left);
  const y = (v) => bottom - ((lift(v) - low) / (high - low)) * (bottom - top);
  const levels = !isLog ? ticks(low, high, 5) : high - low > 2 ? ticks(low, high, 5, 1).map((n) => 10 ** n)
    : ticks(low, high, 5).map((n) => Number((10 ** n).toPrecision(3)));
  const drawing = svg("svg", { width, height, role: "img" },
    levels.map((v) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(v), y2: y(v) }),
      svg("text", { x: left - 6, y: y(v) + 4, "text-anchor": "end" }, tickText(v))]),
    ticks(x0, x1, width / 60, whole ? 1 : 0).map((v) => svg("text", { x: x(v), y: bottom + 16, "text-anchor": "middle" }, tickText(v))),
    svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, across));
  host.replaceChildren(drawing);
  return { drawing, x, y, top, bottom };
}

// `describe` gets the pointer's place, and gives the tip's lines and the marks to draw.
function onHover(host, drawing, describe) {
  const tip = el("div", { class: "tip", role: "tooltip", hidden: "" }), marks = svg("g");
  host.append(tip);
  drawing.append(marks);
  drawing.onpointermove = drawing.onpointerdown = (event) => {
    const box = drawing.getBoundingClientRect(), px = event.clientX - box.left;
    const [lines, shapes] = describe(px, event.clientY - box.top), isLeft = px < box.width / 2;
    tip.replaceChildren(...lines);
    marks.replaceChildren(...shapes);
    tip.style.cssText = `top:${host.offsetTop}px;${isLeft ? "right:12px" : "left:60px"}`;
    tip.hidden = false;
  };
  drawing.onpointerleave = (event) => {
    if (event.pointerType === "touch") return;
    tip.hidden = true;
    marks.replaceChildren();
  };
}

function drawLines(host, block, isLog) {
  const lines = block.series.filter((line) => !chosen.get(`hide ${line.name}`) || block.series.length === 1)
    .map((line) => ({ ...line, points: line.x.map((v, n) => [v, line.y[n]]).filter(([, v]) => v !== null && (!isLog || v > 0)) }))
    .filter((line) => line.points.length);
  const all = lines.flatMap((line) => line.points);
  if (!all.length) return host.replaceChildren(el("p", {}, "Nothing to draw."));
  const { drawing, x, y, top, bottom } = axes(host, extent(all.map(([v]) => v)), extent(all.map(([, v]) => v)),
    { across: block.across, isLog, whole: true });
  const dot = ([a, b], line, r, look = `fill:${colour(line.colour)}`) => svg("circle", { cx: x(a), cy: y(b), r, style: look });
  for (const line of lines) {
    const d = "M" + line.points.map(([a, b]) => `${x(a).toFixed(1)} ${y(b).toFixed(1)}`).join("L");
    const stroke = `stroke:${colour(line.colour)}`;
    drawing.append(svg("path", { d, class: line.faint ? "line faint" : "line", style: stroke }));
    if (line.points.length <= 30 && !line.trend) drawing.append(...line.points.map((point) => dot(point, line, 2.2)));
    if (line.best && (!isLog || line.best[1] > 0)) drawing.append(dot(line.best, line, 6, `fill:none;${stroke}`));
  }
  onHover(host, drawing, (px, py) => {
    // Mostly by the horizontal distance, but where points crowd, the pointer can pick out a spike.
    const distance = ([a, b]) => Math.max(Math.abs(x(a) - px), 3) * 1000 + Math.abs(y(b) - py);
    const nearest = (points) => points.reduce((best, own) => (distance(own) < distance(best) ? own : best));
    const real = lines.filter((line) => !line.trend), found = (real.length ? real : lines).map((line) => [line, nearest(line.points)]);
    const [at] = nearest(found.map(([, point]) => point));
    const near = found.filter(([, [a]]) => Math.abs(x(a) - x(at)) < 4).sort((a, b) => distance(a[1]) - distance(b[1]))
      .slice(0, 8).sort((a, b) => b[1][1] - a[1][1]);
    return [
      [el("b", {}, `${block.across} ${short(at)}`), ...near.map(([line, [a, b]]) => el("div", {}, key(line.colour),
        `${line.name}: ${short(b)}`, a !== at && ` at ${short(a)}`, line.best?.[0] === a && " (best)"))],
      [svg("line", { class: "rule", x1: x(at), x2: x(at), y1: top, y2: bottom }), ...near.map(([line, point]) => dot(point, line, 4))]];
  });
}

function chart(block, later, again) {
  const name = `log ${block.title} ${block.across}`, isLog = !!chosen.get(name), host = el("div", { class: "chart" });
  const toggle = (own) => () => (chosen.set(own, !chosen.get(own)), again());
  later(() => drawLines(host, block, isLog));
  const legend = block.series.map((line) => el("button",
    { "aria-pressed": !chosen.get(`hide ${line.name}`), onclick: toggle(`hide ${line.name}`) }, key(line.colour), line.name));
  const isPlain = block.series.some((line) => line.trend) || (legend.length === 1 && block.across === "step");
  return {
    control: el("button", { "aria-pressed": isLog, title: "Logarithmic scale", onclick: toggle(name) }, "log"),
    body: [host, !isPlain && el("div", { class: "legend" }, legend)],
  };
}

function histogram(block, later, again) {
  const place = Math.min(chosen.get("histogram") ?? 0, block.options.length - 1), host = el("div", { class: "chart" });
  const { low, high, counts } = block.options[place], edge = (n) => low + ((high - low) * n) / counts.length;
  later(() => {
    const { drawing, x, y } = axes(host, [low, high], [0, Math.max(...counts)], { across: "value", margin: 0 });
    const bar = (n, look) => svg("rect", { x: x(edge(n)), width: Math.max(x(edge(1)) - x(low) - 1, 1), y: y(counts[n]), height: y(0) - y(counts[n]), style: look });
    drawing.append(...counts.map((_, n) => bar(n, "fill:var(--c0)")));
    onHover(host, drawing, (px) => {
      const n = Math.max(counts.findLastIndex((_, own) => x(edge(own)) <= px), 0);
      return [[el("b", {}, short(counts[n])), ` from ${short(edge(n), 3)} to ${short(edge(n + 1), 3)}`], [bar(n, "fill:var(--c1)")]];
    });
  });
  const control = el("select", { "aria-label": "Histogram", onchange: () => (chosen.set("histogram", control.selectedIndex), again()) },
    block.options.map((own) => el("option", {}, own.name)));
  control.selectedIndex = place;
  return { control, body: [host] };
}
