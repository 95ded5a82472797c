// Line charts and histograms, drawn as SVG.

const CHART_HEIGHT = 210;
const MAX_TICKS = 12;
const MAX_POINTS_WITH_DOTS = 30;
const MAX_TOOLTIP_LINES = 8;
const PIXELS_PER_LETTER = 6.5;

// Returns the lowest and the highest value.
function extent(values) {
  let lowest = Infinity;
  let highest = -Infinity;
  for (const value of values) {
    lowest = Math.min(lowest, value);
    highest = Math.max(highest, value);
  }
  return [lowest, highest];
}

function formatTick(value) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e6 && magnitude < 1e9) return `${formatNumber(value / 1e6)}M`;
  if (magnitude >= 1e3 && magnitude < 1e6) return `${formatNumber(value / 1e3)}k`;
  return formatNumber(value);
}

// Returns about `count` round values from `low` to `high`.
function linearTicks(low, high, count, minSpacing = 0) {
  const roughSpacing = (high - low) / count;
  const powerOfTen = 10 ** Math.floor(Math.log10(roughSpacing));
  const factor = [1, 2, 5, 10].find((candidate) => candidate * powerOfTen >= roughSpacing);
  const spacing = Math.max(factor * powerOfTen, minSpacing);
  const first = Math.ceil(low / spacing);
  const length = Math.min(Math.floor(high / spacing) - first + 1, MAX_TICKS);
  return Array.from({ length }, (_, index) => (first + index) * spacing || 0); // never -0
}

// `low` and `high` are exponents of ten.
function logTicks(low, high) {
  if (high - low > 2) return linearTicks(low, high, 5, 1).map((exponent) => 10 ** exponent);
  return linearTicks(low, high, 5).map((exponent) => Number((10 ** exponent).toPrecision(3)));
}

// Draws axes in `container`. Returns the SVG element, and the functions from values to its pixels.
function drawAxes(container, [xMin, xMax], [yMin, yMax], { xLabel, isLog = false, isIntegerX = false, margin = 0.06 }) {
  const width = container.clientWidth;
  const left = 46;
  const right = width - 8;
  const top = 8;
  const bottom = CHART_HEIGHT - 34;

  const scale = isLog ? Math.log10 : (value) => value;
  const span = scale(yMax) - scale(yMin);
  const paddingIfFlat = Math.abs(scale(yMax)) * 0.05 || 0.5;
  const padding = span > 1e-9 * paddingIfFlat ? span * margin : paddingIfFlat;
  const low = scale(yMin) - padding;
  const high = scale(yMax) + padding;
  if (xMin === xMax) {
    xMin -= 1;
    xMax += 1;
  }
  const xPixel = (value) => left + ((value - xMin) / (xMax - xMin)) * (right - left);
  const yPixel = (value) => bottom - ((scale(value) - low) / (high - low)) * (bottom - top);

  const drawing = svg("svg", { width, height: CHART_HEIGHT, role: "img" });
  const yTicks = isLog ? logTicks(low, high) : linearTicks(low, high, 5);
  for (const tick of yTicks) {
    drawing.append(
      svg("line", { class: "rule", x1: left, x2: right, y1: yPixel(tick), y2: yPixel(tick) }),
      svg("text", { x: left - 6, y: yPixel(tick) + 4, "text-anchor": "end" }, formatTick(tick)),
    );
  }
  for (const tick of linearTicks(xMin, xMax, width / 60, isIntegerX ? 1 : 0)) {
    drawing.append(svg("text", { x: xPixel(tick), y: bottom + 16, "text-anchor": "middle" }, formatTick(tick)));
  }
  drawing.append(svg("text", { x: (left + right) / 2, y: CHART_HEIGHT - 3, "text-anchor": "middle" }, xLabel));
  container.replaceChildren(drawing);
  return { drawing, xPixel, yPixel, top, bottom };
}

// `describe` gets the pointer's position, and returns the tooltip's `content` and the `highlights` to draw.
function addTooltip(container, drawing, describe) {
  const tooltip = html("div", { class: "tip", role: "tooltip", hidden: "" });
  const overlay = svg("g");
  container.append(tooltip);
  drawing.append(overlay);

  function show(event) {
    const box = drawing.getBoundingClientRect();
    const pointerX = event.clientX - box.left;
    const pointerY = event.clientY - box.top;
    const { content, highlights } = describe(pointerX, pointerY);
    tooltip.replaceChildren(...content);
    overlay.replaceChildren(...highlights);
    const otherSide = pointerX < box.width / 2 ? "right:12px" : "left:60px";
    tooltip.style.cssText = `top:${container.offsetTop}px;${otherSide}`;
    tooltip.hidden = false;
  }

  drawing.onpointermove = show;
  drawing.onpointerdown = show;
  drawing.onpointerleave = (event) => {
    if (event.pointerType === "touch") return;
    tooltip.hidden = true;
    overlay.replaceChildren();
  };
}

// Returns the chart's series that the reader has not hidden, each with the `points` that can be drawn.
function visibleLines(block, isLog) {
  const lines = [];
  for (const series of block.series) {
    if (viewState.get(`hide ${series.name}`) && block.series.length > 1) continue;
    const points = series.x
      .map((x, index) => ({ x, y: series.y[index] }))
      .filter((point) => point.y !== null && (!isLog || point.y > 0));
    if (points.length) lines.push({ ...series, points });
  }
  return lines;
}

function dot(axes, point, line, radius, style = `fill:${colour(line.colour)}`) {
  return svg("circle", { cx: axes.xPixel(point.x), cy: axes.yPixel(point.y), r: radius, style });
}

// Returns the points that a line has from its run's parent, and its own. Where it crosses the fork, both get a `joint`.
function splitAtFork(line, isLog) {
  const step = line.fork?.step ?? -Infinity;
  const inherited = line.points.filter((point) => point.x <= step);
  const own = line.points.filter((point) => point.x > step);
  if (!inherited.length || !own.length) return { inherited, own };
  const before = inherited.at(-1);
  const share = (step - before.x) / (own[0].x - before.x);
  const y = isLog ? before.y * (own[0].y / before.y) ** share : before.y + share * (own[0].y - before.y);
  return { inherited, own, joint: { x: step, y } };
}

// Returns the SVG group of a part of a line: a path through `corners`, and dots at `points` if the line has few.
function linePart(axes, line, points, corners) {
  const group = svg("g");
  if (corners.length && !line.dots) {
    const pixels = corners.map(({ x, y }) => `${axes.xPixel(x).toFixed(1)} ${axes.yPixel(y).toFixed(1)}`);
    const className = line.faint ? "line faint" : "line";
    group.append(svg("path", { d: `M${pixels.join("L")}`, class: className, style: `stroke:${colour(line.colour)}` }));
  }
  if (line.dots || (line.points.length <= MAX_POINTS_WITH_DOTS && !line.trend)) {
    group.append(...points.map((point) => dot(axes, point, line, 2.2)));
  }
  return group;
}

// Draws a dashed rule at the step at which a branch leaves its parent, and the parent's name before it.
function drawFork(axes, { step, parent }, [xMin]) {
  const x = axes.xPixel(step);
  const room = Math.floor((x - axes.xPixel(xMin)) / PIXELS_PER_LETTER);
  const hasRoomBefore = room >= Math.min(parent.length + 1, 12);
  const maxLetters = hasRoomBefore ? room - 1 : 20;
  const name = parent.length > maxLetters ? `${parent.slice(0, maxLetters - 1)}…` : parent;
  const label = hasRoomBefore
    ? svg("text", { x: x - 5, y: axes.top + 8, "text-anchor": "end" }, name)
    : svg("text", { x: x + 5, y: axes.top + 8 }, `← ${name}`);
  const rule = svg("line", { x1: x, x2: x, y1: axes.top, y2: axes.bottom });
  axes.drawing.append(svg("g", { class: "fork" }, rule, label));
}

function drawLine(axes, line, isLog, marksJoint) {
  const stroke = `stroke:${colour(line.colour)}`;
  const { inherited, own, joint } = splitAtFork(line, isLog);
  const joints = joint ? [joint] : [];
  if (inherited.length) {
    const part = linePart(axes, line, inherited, [...inherited, ...joints]);
    part.setAttribute("class", "inherited");
    axes.drawing.prepend(part); // under the parent's own line, if that is drawn too
  }
  axes.drawing.append(linePart(axes, line, own, [...joints, ...own]));
  if (joint && marksJoint) {
    const d = `M${axes.xPixel(joint.x)} ${axes.yPixel(joint.y) - 5}l5 5l-5 5l-5 -5z`;
    axes.drawing.append(svg("path", { d, class: "joint", style: `fill:${colour(line.colour)}` }));
  }
  if (line.best) {
    const [x, y] = line.best;
    if (!isLog || y > 0) axes.drawing.append(dot(axes, { x, y }, line, 6, `fill:none;${stroke}`));
  }
}

// Returns the tooltip for the points that are nearest to the pointer.
function describeLines(axes, lines, xLabel, pointerX, pointerY) {
  // Mostly the horizontal distance; but where points crowd, the pointer can pick out a spike.
  function distance(point) {
    const horizontal = Math.abs(axes.xPixel(point.x) - pointerX);
    const vertical = Math.abs(axes.yPixel(point.y) - pointerY);
    return Math.max(horizontal, 3) * 1000 + vertical;
  }
  const nearest = (points) => points.reduce((best, point) => (distance(point) < distance(best) ? point : best));

  const measuredLines = lines.filter((line) => !line.trend);
  const describedLines = measuredLines.length ? measuredLines : lines;
  const nearestOfEachLine = describedLines.map((line) => ({ ...nearest(line.points), line }));
  const cursorX = nearest(nearestOfEachLine).x;
  const cursorPixel = axes.xPixel(cursorX);
  const points = nearestOfEachLine
    .filter((point) => Math.abs(axes.xPixel(point.x) - cursorPixel) < 4)
    .sort((a, b) => distance(a) - distance(b))
    .slice(0, MAX_TOOLTIP_LINES)
    .sort((a, b) => b.y - a.y);

  const content = [html("b", {}, `${xLabel} ${formatNumber(cursorX)}`)];
  const highlights = [svg("line", { class: "rule", x1: cursorPixel, x2: cursorPixel, y1: axes.top, y2: axes.bottom })];
  for (const point of points) {
    let text = `${point.line.name}: ${formatNumber(point.y)}`;
    if (point.x !== cursorX) text += ` at ${formatNumber(point.x)}`;
    if (point.line.best?.[0] === point.x) text += " (best)";
    if (point.x <= point.line.fork?.step) text += ` (from ${point.line.fork.parent})`;
    content.push(html("div", {}, colourSwatch(point.line.colour), text));
    highlights.push(dot(axes, point, point.line, 4));
  }
  return { content, highlights };
}

function drawLineChart(container, block, isLog) {
  const lines = visibleLines(block, isLog);
  if (!lines.length) {
    container.replaceChildren(html("p", {}, "Nothing to draw."));
    return;
  }
  const points = lines.flatMap((line) => line.points);
  const xRange = extent([...points.map((point) => point.x), ...(block.fork ? [block.fork.step] : [])]);
  const yRange = extent(points.map((point) => point.y));
  const axes = drawAxes(container, xRange, yRange, { xLabel: block.across, isLog, isIntegerX: true });
  for (const line of lines) drawLine(axes, line, isLog, !block.fork);
  if (block.fork) drawFork(axes, block.fork, xRange);
  addTooltip(container, axes.drawing, (x, y) => describeLines(axes, lines, block.across, x, y));
}

function chartBlock(block, { afterLayout, rerender }) {
  const toggle = (key) => () => {
    viewState.set(key, !viewState.get(key));
    rerender();
  };
  const logKey = `log ${block.title} ${block.across}`;
  const isLog = Boolean(viewState.get(logKey));
  const container = html("div", { class: "chart" });
  afterLayout(() => drawLineChart(container, block, isLog));

  const buttons = block.series.map((series) => {
    const hideKey = `hide ${series.name}`;
    const attributes = { "aria-pressed": !viewState.get(hideKey), onclick: toggle(hideKey) };
    return html("button", attributes, colourSwatch(series.colour), series.name);
  });
  const isOneLine = buttons.length === 1 && block.across === "step" && !block.legend;
  const showsOneValue = block.series.some((series) => series.trend) || isOneLine;
  return {
    control: html("button", { "aria-pressed": isLog, title: "Logarithmic scale", onclick: toggle(logKey) }, "log"),
    body: [container, !showsOneValue && html("div", { class: "legend" }, buttons)],
  };
}

function drawHistogram(container, { low, high, counts }) {
  const edge = (bin) => low + ((high - low) * bin) / counts.length;
  const yRange = [0, Math.max(...counts)];
  const { drawing, xPixel, yPixel } = drawAxes(container, [low, high], yRange, { xLabel: "value", margin: 0 });
  const width = Math.max(xPixel(edge(1)) - xPixel(low) - 1, 1);

  function bar(bin, style) {
    const y = yPixel(counts[bin]);
    return svg("rect", { x: xPixel(edge(bin)), width, y, height: yPixel(0) - y, style });
  }

  drawing.append(...counts.map((_, bin) => bar(bin, "fill:var(--c0)")));
  addTooltip(container, drawing, (pointerX) => {
    const bin = Math.max(counts.findLastIndex((_, index) => xPixel(edge(index)) <= pointerX), 0);
    const range = ` from ${formatNumber(edge(bin), 3)} to ${formatNumber(edge(bin + 1), 3)}`;
    return { content: [html("b", {}, formatNumber(counts[bin])), range], highlights: [bar(bin, "fill:var(--c1)")] };
  });
}

function histogramBlock(block, { afterLayout, rerender }) {
  const selected = Math.min(viewState.get("histogram") ?? 0, block.options.length - 1);
  const container = html("div", { class: "chart" });
  afterLayout(() => drawHistogram(container, block.options[selected]));

  const options = block.options.map((option) => html("option", {}, option.name));
  const control = html("select", { "aria-label": "Histogram" }, options);
  control.selectedIndex = selected;
  control.onchange = () => {
    viewState.set("histogram", control.selectedIndex);
    rerender();
  };
  return { control, body: [container] };
}
