// The blocks that are not charts: tables, confusion matrices, pictures, examples, notes, and the shares of a run's time.

// A cell is a text, or a text with the length of a bar.
function cellText(cell) {
  return Array.isArray(cell) ? cell[0] : (cell ?? "");
}

// Returns the number that a cell starts with, as in "1,200", "3e-4" or "25.6M", or else NaN.
function cellNumber(cell) {
  const match = cellText(cell).replaceAll(",", "").match(/^(-?[\d.]+(?:e[-+]?\d+)?)([kMGT]?)(?: |$)/);
  if (!match) return NaN;
  const [, digits, suffix] = match;
  return Number(digits) * 1000 ** ["", "k", "M", "G", "T"].indexOf(suffix);
}

function compareCells(a, b) {
  return cellNumber(a) - cellNumber(b) || cellText(a).localeCompare(cellText(b), "en", { numeric: true });
}

function namesAndValuesBlock(block) {
  const entries = block.rows.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
  return { wide: block.columns, body: [html("dl", {}, entries)] };
}

function tableBlock(block, { rerender }) {
  if (!block.header.length) return namesAndValuesBlock(block);
  const sortKey = `sort ${block.header}`;
  const sorting = viewState.get(sortKey); // its direction is 1 or -1

  function headerCell(title, column) {
    const isSorted = column === sorting?.column;
    function onclick() {
      if (!block.sortable) return;
      viewState.set(sortKey, { column, direction: isSorted ? -sorting.direction : 1 });
      rerender();
    }
    return html("th", { onclick }, title, isSorted && (sorting.direction > 0 ? " ↑" : " ↓"));
  }

  function bodyCell(cell, column, rowIndex) {
    if (Array.isArray(cell)) {
      const [text, barLength] = cell;
      return html("td", { class: "bar", style: `--share:${100 * barLength}%` }, text);
    }
    return html("td", {}, block.keyed && column === 0 && colourSwatch(rowIndex), cell);
  }

  const rows = block.rows.map((cells, index) => ({ cells, index })); // a row keeps its colour when it is sorted
  if (sorting) rows.sort((a, b) => sorting.direction * compareCells(a.cells[sorting.column], b.cells[sorting.column]));
  const bodyRows = rows.map((row) => html("tr", {}, row.cells.map((cell, column) => bodyCell(cell, column, row.index))));
  const classes = ["numeric", "keyed", "sortable"].filter((name) => block[name]);
  const table = html(
    "table",
    { class: classes.join(" ") },
    html("thead", {}, html("tr", {}, block.header.map(headerCell))),
    html("tbody", {}, bodyRows),
  );
  return { wide: block.wide, body: [html("div", { class: block.short ? "scroll short" : "scroll" }, table)] };
}

function confusionMatrixBlock({ rows, names }) {
  const isLarge = names.length > 24; // its cells have no room for text
  const hasUprightNames = isLarge || names.some((name) => name.length > 3);
  const totals = rows.map((counts) => counts.reduce((sum, count) => sum + count, 0));
  const inPercent = Math.max(...totals) > 9999;
  let cellPixels = 42;
  if (names.length > 8) cellPixels = 28;
  if (isLarge) cellPixels = 13;

  function label(count, share) {
    if (isLarge || !count) return "";
    if (inPercent) return Math.round(100 * share) || "";
    return formatNumber(count, 4);
  }

  function cell(count, truth, prediction) {
    const share = count / (totals[truth] || 1);
    const intensity = count ? 8 + 72 * Math.sqrt(share) : 0;
    const hue = colour(truth === prediction ? 0 : 1);
    const percent = (100 * share).toFixed(1);
    const title = `${names[truth]}, taken for ${names[prediction]}: ${formatNumber(count ?? 0)} (${percent}%)`;
    const style = `background:color-mix(in srgb, ${hue} ${intensity * 0.75}%, var(--page))`;
    return html("td", { title, style }, label(count, share));
  }

  const nameClass = hasUprightNames ? "upright" : "";
  const headerCells = names.map((name) => html("th", { title: name }, html("span", { class: nameClass }, name)));
  const bodyRows = rows.map((counts, truth) => {
    const cells = counts.map((count, prediction) => cell(count, truth, prediction));
    return html("tr", {}, html("th", { title: names[truth] }, names[truth]), cells);
  });
  const table = html(
    "table",
    { class: "matrix", style: `--cell:${cellPixels}px` },
    html("thead", {}, html("tr", {}, html("th"), headerCells)),
    html("tbody", {}, bodyRows),
  );
  let caption = "A row is the truth, and a column the prediction.";
  if (inPercent) caption += " In percent of the row.";
  return { wide: names.length > 14, body: [html("p", {}, caption), html("div", { class: "scroll" }, table)] };
}

function pictureBlock({ jpeg, title }) {
  return { wide: true, body: [html("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: title })] };
}

function examplesBlock({ examples, colours, side }) {
  function pictureElement([caption, jpeg], name) {
    const image = html("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: name });
    return html("figure", {}, image, caption && html("figcaption", {}, caption));
  }

  function exampleElement({ name, loss, truth, prediction, pictures }) {
    const facts = { truth, predicted: prediction, loss };
    return html(
      "div",
      { class: "example" },
      pictures.length > 0 && html("div", { class: "pictures" }, pictures.map((picture) => pictureElement(picture, name))),
      html("b", {}, name),
      namesAndValuesBlock({ rows: Object.entries(facts) }).body,
    );
  }

  const mostPictures = Math.max(1, ...examples.map((example) => example.pictures.length));
  const leastWidth = Math.max([230, 260, 440][mostPictures - 1], 0.75 * side);
  const grid = html("div", { class: "examples", style: `--least:${leastWidth}px` });
  grid.append(...examples.map(exampleElement));
  const keys = colours.map(([name, levels]) => {
    return html("span", {}, html("i", { class: "key", style: `background:rgb(${levels})` }), name);
  });
  return { wide: true, body: [grid, keys.length > 0 && html("div", { class: "legend" }, keys)] };
}

function notesBlock({ items }) {
  return { wide: true, body: [html("ul", { class: "notes" }, items.map((text) => html("li", {}, text)))] };
}

function timeSharesBlock({ parts, note }) {
  const colours = [1, 0, 2, 3]; // waiting for data gets the colour that warns
  const bar = html("div", { class: "shares" });
  const legend = html("div", { class: "legend" });
  for (const [index, [phase, share, time]] of parts.entries()) {
    bar.append(html("i", { style: `flex:${share};background:${colour(colours[index])}` }));
    legend.append(html("span", {}, colourSwatch(colours[index]), `${phase} ${Math.round(100 * share)}% (${time})`));
  }
  return { wide: true, body: [bar, legend, note && html("p", {}, note)] };
}
