// The other blocks, the page around them, and following a run.

function table(block, later, again) {
  if (!block.header.length) {
    return { wide: block.columns, body: [el("dl", {}, block.rows.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))))] };
  }
  const name = `sort ${block.header}`, [by, way] = chosen.get(name) ?? [];
  const text = (cell) => (Array.isArray(cell) ? cell[0] : cell ?? "");
  const amount = (cell) => {
    const [, digits, unit] = text(cell).replaceAll(",", "").match(/^(-?[\d.]+(?:e[-+]?\d+)?)([kMGT]?)(?: |$)/) ?? [];
    return Number(digits) * 1000 ** " kMGT".indexOf(unit || " ");
  };
  const order = (a, b) => amount(a) - amount(b) || text(a).localeCompare(text(b), "en", { numeric: true });
  const rows = block.rows.map((row, n) => [row, n]);
  if (way) rows.sort(([a], [b]) => way * order(a[by], b[by]));
  const sortBy = (n) => () => block.sortable && (chosen.set(name, [n, n === by ? -way : 1]), again());
  const look = ["numeric", "keyed", "sortable"].filter((own) => block[own]).join(" ");
  return { wide: block.wide, body: [el("div", { class: block.short ? "scroll short" : "scroll" }, el("table", { class: look },
    el("thead", {}, el("tr", {}, block.header.map((own, n) => el("th", { onclick: sortBy(n) }, own, n === by && (way > 0 ? " ↑" : " ↓"))))),
    el("tbody", {}, rows.map(([row, run]) => el("tr", {}, row.map((cell, n) => Array.isArray(cell)
      ? el("td", { class: "bar", style: `--share:${100 * cell[1]}%` }, cell[0])
      : el("td", {}, block.keyed && !n && key(run), cell)))))))] };
}

function matrix({ rows, names }) {
  const isLarge = names.length > 24, isUpright = isLarge || names.some((name) => name.length > 3);
  const totals = rows.map((row) => row.reduce((a, b) => a + b, 0)), asShares = Math.max(...totals) > 9999;
  const cell = (count, row, column) => {
    const share = count / (totals[row] || 1), depth = count ? 8 + 72 * Math.sqrt(share) : 0;
    return el("td", {
      title: `${names[row]}, taken for ${names[column]}: ${short(count ?? 0)} (${(100 * share).toFixed(1)}%)`,
      style: `background:color-mix(in srgb, var(--c${+(row !== column)}) ${depth * 0.75}%, var(--page))`,
    }, !isLarge && (asShares ? Math.round(100 * share) || "" : count ? short(count, 4) : ""));
  };
  return { wide: names.length > 14, body: [
    el("p", {}, `A row is the truth, and a column the prediction.${asShares ? " In percent of the row." : ""}`),
    el("div", { class: "scroll" }, el("table", { class: "matrix", style: `--cell:${isLarge ? 13 : names.length > 8 ? 28 : 42}px` },
      el("thead", {}, el("tr", {}, el("th"), names.map((name) => el("th", { title: name }, el("span", { class: isUpright ? "upright" : "" }, name))))),
      el("tbody", {}, rows.map((own, row) => el("tr", {}, el("th", { title: names[row] }, names[row]), own.map((count, column) => cell(count, row, column)))))))] };
}

const picture = (block) => ({ wide: true, body: [el("img", { src: `data:image/jpeg;base64,${block.jpeg}`, alt: block.title })] });

function notes({ items }) {
  return { wide: true, body: [el("ul", { class: "notes" }, items.map((text) => el("li", {}, text)))] };
}

function shares({ parts, note }) {
  const colours = [1, 0, 2, 3];
  return { wide: true, body: [
    el("div", { class: "shares" }, parts.map(([, share], n) => el("i", { style: `flex:${share};background:${colour(colours[n])}` }))),
    el("div", { class: "legend" }, parts.map(([name, share, time], n) => el("span", {}, key(colours[n]), `${name} ${Math.round(100 * share)}% (${time})`))),
    note && el("p", {}, note)] };
}

// A killed run cannot say so. Its page can only notice that nothing new has come.
const isSilent = (page) => page.status === "running" && Date.now() / 1000 - page.written > 150 + 3 * page.pause;

function render(page) {
  const drawings = [], main = document.querySelector("main"), scrolled = scrollY;
  const card = (block) => {
    const made = { chart, histogram, table, matrix, picture, shares, notes }[block.kind](block, (draw) => drawings.push(draw), () => render(page));
    return el("div", { class: made.wide ? "card wide" : "card" }, block.title && el("header", {}, el("h3", {}, block.title), made.control), made.body);
  };
  const written = new Date(page.written * 1000).toLocaleString();
  const [status, reason] = isSilent(page)
    ? ["silent", `No news since ${written}. The run was killed, or is in a very long step, or this is a copy of its report.`]
    : [page.status, page.status === "finished" ? "" : page.reason];
  main.style.minHeight = `${main.offsetHeight}px`; // so that the page does not jump while it is drawn again
  main.replaceChildren(
    el("header", {}, el("h1", {}, page.title), status && el("span", { class: `status ${status}` }, status),
      el("p", {}, [...page.facts, page.status === "finished" && page.reason].filter(Boolean).join(" · ")),
      reason && el("p", { class: "reason" }, reason),
      page.tiles.length > 0 && el("div", { class: "tiles" }, page.tiles.map((own) =>
        el("div", { class: "tile" }, el("span", {}, own.label), el("b", {}, own.value), el("small", {}, own.note))))),
    ...page.sections.map((own) => el("section", {}, el("h2", {}, own.title), own.note && el("p", {}, own.note),
      el("div", { class: own.blocks[0].kind === "chart" ? "cards" : "cards halves" }, own.blocks.map(card)))),
    el("footer", {}, `Written by Treadle, ${written}.`));
  drawings.forEach((draw) => draw());
  main.style.minHeight = "";
  scrollTo(scrollX, scrolled);
}

// A page opened from a disk may not read files, but it may frame one. A hidden copy of this one hands over its data.
function follow(current, show) {
  let frame;
  addEventListener("message", (event) => {
    if (frame && event.source === frame.contentWindow) {
      frame.remove();
      show(event.data);
    }
  });
  (function wait() {
    setTimeout(() => {
      frame?.remove();
      if (!document.hidden) document.body.append(frame = el("iframe", { hidden: "", src: `${location.href.split(/[?#]/)[0]}?newer=${Date.now()}` }));
      wait();
    }, ["finished", "stopped"].includes(current().status) ? 10000 : 3000);
  })();
}

{
  let page = JSON.parse(document.getElementById("data").textContent), width = innerWidth, wasSilent = isSilent(page);
  if (parent !== window && location.search.startsWith("?newer=")) {
    parent.postMessage(page, location.protocol === "file:" ? "*" : location.origin);
  } else {
    render(page);
    addEventListener("resize", () => width !== innerWidth && (width = innerWidth, render(page)));
    if (page.follows && /^(file|https?):$/.test(location.protocol)) {
      follow(() => page, (newer) => {
        const isBusy = document.querySelector(".chart:hover, select:focus") || !getSelection().isCollapsed;
        if ((newer.written === page.written && isSilent(newer) === wasSilent) || (isBusy && newer.status === page.status && !wasSilent)) return;
        [page, wasSilent] = [newer, isSilent(newer)];
        render(page);
      });
    }
  }
}
