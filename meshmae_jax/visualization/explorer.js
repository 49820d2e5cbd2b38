// The behavior of explorer.html. Users' text enters the page only as text nodes and `title` properties.

const TILE_SIZE = 60; // pixels
const TILE_SPACING = 66;
const CLICK_RADIUS = 12;
const DRAG_THRESHOLD = 4;
const PAGE_SIZE = 60; // list items

const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const shapes = data.names.map((_, shape) => shape);
const groupByShape = new Map(data.duplicates.flatMap((group) => group.map((shape) => [shape, group])));
const state = { coloring: data.colorings[0], code: null, visible: shapes, selected: null };
const tiles = new Map(); // from a shape to its image on the map
const map = getElement("map");

await Bokeh.embed.embed_item(data.plot, "map");
const { x_range: xRange, y_range: yRange } = Bokeh.documents[0].get_model_by_name("map");
const points = Bokeh.documents[0].get_model_by_name("points");

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createImage = (shape) => createElement("img", { src: `data:image/webp;base64,${data.thumbnails[shape]}`, alt: "" });
const getColor = (shape) => state.coloring.legend[state.coloring.codes[shape]][1];
const formatCount = (count) => count.toLocaleString("en");
const describeFaces = (shape) => `${formatCount(data.face_counts[shape])} triangles`;

// The map

let viewSize = [1, 1];

function setView(centerX, centerY, unitsPerPixel) {
  viewSize = [map.clientWidth, map.clientHeight];
  const [halfWidth, halfHeight] = viewSize.map((pixels) => (pixels * unitsPerPixel) / 2);
  xRange.setv({ start: centerX - halfWidth, end: centerX + halfWidth });
  yRange.setv({ start: centerY - halfHeight, end: centerY + halfHeight });
}

const getUnitsPerPixel = () => (xRange.end - xRange.start) / viewSize[0];

function resetView() {
  const [[left, right], [bottom, top]] = [0, 1].map((axis) => {
    const values = Float64Array.from(data.coordinates, (point) => point[axis]).sort();
    return [values[0], values.at(-1)];
  });
  const legendWidth = Math.min(getElement("legend").offsetWidth, map.clientWidth / 4);
  const [width, height] = [map.clientWidth - legendWidth, map.clientHeight].map((size) => Math.max(size - 100, 1));
  const unitsPerPixel = Math.max((right - left) / width, (top - bottom) / height, 1e-3);
  setView((left + right - legendWidth * unitsPerPixel) / 2, (bottom + top) / 2, unitsPerPixel);
}

function createProjection() {
  const [left, top, unitsPerPixel] = [xRange.start, yRange.end, getUnitsPerPixel()];
  return (shape) => {
    const [x, y] = data.coordinates[shape];
    return [(x - left) / unitsPerPixel, (top - y) / unitsPerPixel];
  };
}

const isInView = ([x, y], margin) => x > -margin && y > -margin && x < viewSize[0] + margin && y < viewSize[1] + margin;

// Chooses thumbnails that do not overlap. Those already shown come first, so that panning does not exchange them.
function chooseTiles() {
  const project = createProjection();
  const chosen = new Map();
  const selection = state.selected === null ? [] : [state.selected, ...data.neighbors[state.selected]];
  const others = getElement("thumbnails").checked ? state.visible : [];
  const candidates = [...selection, ...others.filter((shape) => tiles.has(shape)), ...others];
  const occupiedCells = new Map(); // from a cell of the grid to its one tile's position
  const offsets = [-1, 0, 1];
  for (const shape of candidates) {
    const position = project(shape);
    if (!isInView(position, TILE_SIZE)) continue;
    const [column, row] = position.map((pixels) => Math.floor(pixels / TILE_SPACING));
    const cell = row * 1000 + column;
    if (occupiedCells.has(cell)) continue;
    const overlaps = (other) => other?.every((pixels, axis) => Math.abs(pixels - position[axis]) < TILE_SPACING);
    if (offsets.some((dy) => offsets.some((dx) => overlaps(occupiedCells.get(cell + dy * 1000 + dx))))) continue;
    occupiedCells.set(cell, position);
    chosen.set(shape, position);
  }
  return chosen;
}

function drawTiles() {
  const chosen = chooseTiles();
  for (const [shape, image] of tiles) {
    if (chosen.has(shape)) continue;
    image.remove();
    tiles.delete(shape);
  }
  for (const [shape, [x, y]] of chosen) {
    if (!tiles.has(shape)) tiles.set(shape, getElement("tiles").appendChild(createImage(shape)));
    const isNeighbor = data.neighbors[state.selected]?.includes(shape);
    tiles.get(shape).className = shape === state.selected ? "selected" : isNeighbor ? "neighbor" : "";
    Object.assign(tiles.get(shape).style, {
      left: `${x - TILE_SIZE / 2}px`,
      top: `${y - TILE_SIZE / 2}px`,
      width: `${TILE_SIZE}px`,
      height: `${TILE_SIZE}px`,
      borderColor: getColor(shape),
    });
  }
}

let pendingFrame = null;

function scheduleTiles() {
  pendingFrame ??= requestAnimationFrame(() => {
    pendingFrame = null;
    drawTiles();
  });
}

function findShapeAt({ clientX, clientY }) {
  const bounds = map.getBoundingClientRect();
  const project = createProjection();
  const measureDistance = (shape) => {
    const [x, y] = project(shape);
    return Math.max(Math.abs(x + bounds.left - clientX), Math.abs(y + bounds.top - clientY));
  };
  const tile = [...tiles.keys()].find((shape) => measureDistance(shape) <= TILE_SIZE / 2);
  const close = state.visible.filter((shape) => measureDistance(shape) <= CLICK_RADIUS);
  return tile ?? close.sort((first, second) => measureDistance(first) - measureDistance(second))[0];
}

// Colors

function setColoring(coloring, code = null) {
  const visible = code === null ? shapes : shapes.filter((shape) => coloring.codes[shape] === code);
  Object.assign(state, { coloring, code, visible });
  const [x, y] = [0, 1].map((axis) => visible.map((shape) => data.coordinates[shape][axis]));
  points.data = { x, y, color: visible.map(getColor) };
  const counts = coloring.legend.map(() => 0);
  for (const shapeCode of coloring.codes) counts[shapeCode] += 1;
  const entries = coloring.legend.flatMap(([label, color], entryCode) => {
    if (!counts[entryCode]) return [];
    const swatch = createElement("span", {});
    swatch.style.background = color;
    const onclick = () => setColoring(coloring, entryCode === code ? null : entryCode);
    const properties = { onclick, title: label, ariaPressed: entryCode === code };
    return createElement("button", properties, swatch, `${label} (${formatCount(counts[entryCode])})`);
  });
  getElement("legend").replaceChildren(...(coloring.cells.some(Boolean) ? entries : []));
  scheduleTiles();
}

// The side panel

function createCard(shape, note) {
  const name = data.names[shape];
  const properties = { title: name, onclick: () => selectShape(shape) };
  return createElement("button", properties, createImage(shape), name, createElement("small", {}, note));
}

// Creates the elements of a long list only as the user asks for them.
function createList(className, items, createItem) {
  const list = createElement("div", { className });
  const moreButton = createElement("button", { className: "more" }, "Show more");
  moreButton.onclick = () => {
    const start = list.childElementCount;
    list.append(...items.slice(start, start + PAGE_SIZE).map((item, index) => createItem(item, start + index)));
    moreButton.hidden = list.childElementCount === items.length;
  };
  moreButton.onclick();
  return createElement("div", {}, list, moreButton);
}

const createCards = (members) => createList("cards", members, (shape) => createCard(shape, describeFaces(shape)));

function showPanel(tab, ...children) {
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.id === tab;
  getElement("panel").replaceChildren(...children);
  getElement("panel").scrollTop = 0;
}

function showShape() {
  const shape = state.selected;
  if (shape === null) {
    showPanel("shape", createElement("p", {}, "Click a shape to see its neighbors. Scroll to zoom, and drag to pan."));
    return;
  }
  const cells = data.colorings.map(({ name, cells }) => [name, cells[shape]]).filter(([, cell]) => cell);
  const details = [["size", describeFaces(shape)], ...cells].flatMap(([name, cell]) => [
    createElement("dt", {}, name),
    createElement("dd", {}, cell),
  ]);
  const copies = groupByShape.get(shape)?.filter((other) => other !== shape);
  const createNeighbor = (other, rank) => createCard(other, `distance ${data.distances[shape][rank].toFixed(3)}`);
  showPanel(
    "shape",
    createElement("h2", {}, data.names[shape]),
    createImage(shape),
    createElement("dl", {}, ...details),
    ...(copies ? [createElement("h2", {}, "Duplicates"), createCards(copies)] : []),
    createElement("h2", {}, "Nearest shapes"),
    createList("cards", data.neighbors[shape], createNeighbor),
  );
}

function selectShape(shape) {
  state.selected = shape;
  if (!isInView(createProjection()(shape), 0)) setView(...data.coordinates[shape], getUnitsPerPixel());
  showShape();
  scheduleTiles();
}

function showDuplicates() {
  const createGroup = (group, index) =>
    createElement("section", {}, createElement("h2", {}, `Group ${index + 1}`), createCards(group));
  const note = "The surfaces in a group coincide after rotation and scaling. The first has the most triangles.";
  showPanel("duplicates", createElement("p", {}, note), createList("", data.duplicates, createGroup));
}

function showOutliers() {
  const note = "These shapes are unusually far from their nearest neighbors, the farthest first.";
  showPanel("outliers", createElement("p", {}, note), createCards(data.outliers));
}

function showMatches({ target }) {
  const matches = shapes.filter((shape) => data.names[shape].toLowerCase().includes(target.value.toLowerCase()));
  showPanel(null, createElement("p", {}, `Matching files: ${formatCount(matches.length)}`), createCards(matches));
}

// Start-up

document.title = getElement("title").textContent = `${data.title} (${formatCount(shapes.length)})`;
getElement("shape").onclick = showShape;
Object.assign(getElement("duplicates"), { onclick: showDuplicates, textContent: `Duplicates (${data.duplicates.length})` });
Object.assign(getElement("outliers"), { onclick: showOutliers, textContent: `Outliers (${data.outliers.length})` });
getElement("find").oninput = showMatches;
getElement("reset").onclick = resetView;
getElement("thumbnails").onchange = scheduleTiles;
getElement("coloring").append(...data.colorings.map(({ name }) => createElement("option", {}, name)));
getElement("coloring").onchange = ({ target }) => setColoring(data.colorings[target.selectedIndex]);

let pressEvent = null;
map.addEventListener("pointerdown", (event) => (pressEvent = event), true);
map.addEventListener("click", (event) => {
  const isDrag = Math.hypot(event.clientX - pressEvent.clientX, event.clientY - pressEvent.clientY) > DRAG_THRESHOLD;
  const shape = isDrag ? undefined : findShapeAt(event);
  if (shape !== undefined) selectShape(shape);
});
map.addEventListener("pointermove", (event) => {
  if (!event.buttons) map.title = data.names[findShapeAt(event)] ?? "";
});
for (const range of [xRange, yRange]) range.change.connect(scheduleTiles);
addEventListener("resize", () => {
  setView((xRange.start + xRange.end) / 2, (yRange.start + yRange.end) / 2, getUnitsPerPixel());
});

getElement("coloring").selectedIndex = Math.max(data.colorings.findIndex(({ cells }) => cells.some(Boolean)), 0);
setColoring(data.colorings[getElement("coloring").selectedIndex]);
resetView();
showShape();
