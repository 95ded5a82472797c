// Rendering the page from its JSON data (`Page` in `blocks.py`), and refreshing it while its run goes on.

// Each takes a block, and two functions: `afterLayout(draw)` puts off drawing until the card has its width, and
// `rerender()` renders the page again. It returns the card's `body`, and perhaps a `control` and whether it is `wide`.
const BLOCK_BUILDERS = {
  chart: chartBlock,
  histogram: histogramBlock,
  table: tableBlock,
  matrix: confusionMatrixBlock,
  picture: pictureBlock,
  examples: examplesBlock,
  shares: timeSharesBlock,
  notes: notesBlock,
};

// A killed run cannot say so. Its page can only notice that nothing new has come.
function isSilent(page) {
  const ageSeconds = Date.now() / 1000 - page.written;
  return page.status === "running" && ageSeconds > 150 + 3 * page.pause;
}

function tileElement({ label, value, note }) {
  return html("div", { class: "tile" }, html("span", {}, label), html("b", {}, value), html("small", {}, note));
}

function headerElement(page, writtenAt) {
  let status = page.status;
  let notice = page.reason;
  const subtitle = [...page.facts];
  if (isSilent(page)) {
    status = "silent";
    notice =
      `No news since ${writtenAt}. ` +
      "The run was killed, or is in a very long step, or this is a copy of its report.";
  } else if (page.status === "finished") {
    notice = "";
    subtitle.push(page.reason);
  }
  return html(
    "header",
    {},
    html("h1", {}, page.title),
    status && html("span", { class: `status ${status}` }, status),
    html("p", {}, subtitle.filter(Boolean).join(" · ")),
    notice && html("p", { class: "reason" }, notice),
    page.tiles.length > 0 && html("div", { class: "tiles" }, page.tiles.map(tileElement)),
  );
}

function cardElement(block, callbacks) {
  const { body, control, wide } = BLOCK_BUILDERS[block.kind](block, callbacks);
  const split = block.split && html("span", { class: "split", title: "The split that it shows" }, block.split);
  const header = block.title && html("header", {}, html("h3", {}, block.title), split, control);
  return html("div", { class: wide ? "card wide" : "card" }, header, body);
}

function sectionElement({ title, note, blocks }, callbacks) {
  const layout = blocks[0].kind === "chart" ? "cards" : "cards halves";
  const cards = blocks.map((block) => cardElement(block, callbacks));
  return html("section", {}, html("h2", {}, title), note && html("p", {}, note), html("div", { class: layout }, cards));
}

function render(page) {
  const main = document.querySelector("main");
  const scrollPosition = scrollY;
  const writtenAt = new Date(page.written * 1000).toLocaleString();
  const pendingDrawings = [];
  const callbacks = { afterLayout: (draw) => pendingDrawings.push(draw), rerender: () => render(page) };

  main.style.minHeight = `${main.offsetHeight}px`; // so that the page does not jump while it is drawn again
  main.replaceChildren(
    headerElement(page, writtenAt),
    ...page.sections.map((section) => sectionElement(section, callbacks)),
    html("footer", {}, `Written by Treadle, ${writtenAt}.`),
  );
  for (const draw of pendingDrawings) draw();
  main.style.minHeight = "";
  scrollTo(scrollX, scrollPosition);
}

// A page opened from a disk may not read files, but it may frame one. A hidden copy of this one hands over its data.
function pollForUpdates(currentPage, onUpdate) {
  let frame;
  addEventListener("message", (event) => {
    if (frame && event.source === frame.contentWindow) {
      frame.remove();
      onUpdate(event.data);
    }
  });

  function poll() {
    frame?.remove();
    if (!document.hidden) {
      const address = location.href.split(/[?#]/)[0];
      frame = html("iframe", { hidden: "", src: `${address}?newer=${Date.now()}` });
      document.body.append(frame);
    }
    scheduleNextPoll();
  }

  function scheduleNextPoll() {
    const hasEnded = ["finished", "stopped"].includes(currentPage().status);
    setTimeout(poll, hasEnded ? 10000 : 3000);
  }

  scheduleNextPoll();
}

function start() {
  let page = JSON.parse(document.getElementById("data").textContent);
  const isHiddenCopy = parent !== window && location.search.startsWith("?newer=");
  if (isHiddenCopy) {
    parent.postMessage(page, location.protocol === "file:" ? "*" : location.origin);
    return;
  }

  let wasSilent = isSilent(page);
  let renderedWidth = innerWidth;
  render(page);
  addEventListener("resize", () => {
    if (innerWidth === renderedWidth) return;
    renderedWidth = innerWidth;
    render(page);
  });

  function onUpdate(newPage) {
    const isUnchanged = newPage.written === page.written && isSilent(newPage) === wasSilent;
    const isReaderBusy = document.querySelector(".chart:hover, select:focus") || !getSelection().isCollapsed;
    const isUrgent = newPage.status !== page.status || wasSilent;
    if (isUnchanged || (isReaderBusy && !isUrgent)) return;
    page = newPage;
    wasSilent = isSilent(page);
    render(page);
  }

  if (page.follows && /^(file|https?):$/.test(location.protocol)) pollForUpdates(() => page, onUpdate);
}

start();
