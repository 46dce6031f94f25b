// Lets a visitor paint over cells of a finished image, by pointer or by keyboard.
// It continues `stage.js`.

const dialog = tab.querySelector("dialog");
const find = (selector) => dialog.querySelector(selector);
const [canvas, prompt] = ["canvas", ".vg-words input"].map(find);
const SIDE = 32; // canvas pixels a cell
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const earlier = []; // the results that each edit started from
let rows, columns, painted, cursor, stroke;

function show() {
  const context = canvas.getContext("2d");
  const box = (row, column) => [column * SIDE, row * SIDE, SIDE, SIDE];
  context.clearRect(0, 0, canvas.width, canvas.height);
  painted.forEach((on, i) => {
    if (!on) return;
    // Light and dark by turns, which shows on any colour.
    const [row, column] = [Math.floor(i / columns), i % columns];
    context.fillStyle = (row + column) % 2 ? "rgb(20 27 41 / 78%)" : "rgb(154 167 187 / 82%)";
    context.fillRect(...box(row, column));
  });
  if (canvas.matches(":focus-visible"))
    for (const [colour, width] of [["white", 7], ["black", 3]]) {
      [context.strokeStyle, context.lineWidth] = [colour, width];
      context.strokeRect(...box(...cursor));
    }
  const count = painted.filter(Boolean).length;
  find("output").textContent = `${count} of ${painted.length} cells`;
  find(".vg-redraw").disabled = !count;
}

// Set the cells whose centres the brush covers. Its place is in cells, with fractions.
function dab([y, x], value) {
  const reach = (find(".vg-brush input").valueAsNumber * Math.max(rows, columns)) / 32;
  painted.forEach((_, i) => {
    const [down, across] = [Math.floor(i / columns) + 0.5 - y, (i % columns) + 0.5 - x];
    if (Math.max(Math.abs(down), Math.abs(across)) <= Math.max(reach, 0.5)) painted[i] = value;
  });
}

function place(event) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [((event.clientY - top) / height) * rows, ((event.clientX - left) / width) * columns];
}

// A stroke that starts on a painted cell erases.
const inkAt = ([y, x]) => !painted[Math.floor(y) * columns + Math.floor(x)];

canvas.addEventListener("pointerdown", (event) => {
  canvas.setPointerCapture(event.pointerId);
  stroke = { at: place(event), ink: inkAt(place(event)) };
  dab(stroke.at, stroke.ink);
  show();
});

canvas.addEventListener("pointermove", (event) => {
  if (!stroke) return;
  const [from, to] = [stroke.at, place(event)];
  const dabs = Math.ceil(2 * Math.hypot(to[0] - from[0], to[1] - from[1])); // a swipe has no gaps
  for (let i = 1; i <= dabs; i++)
    dab([0, 1].map((axis) => from[axis] + ((to[axis] - from[axis]) * i) / dabs), stroke.ink);
  stroke.at = to;
  show();
});

canvas.addEventListener("lostpointercapture", () => (stroke = null));
for (const type of ["focus", "blur"]) canvas.addEventListener(type, show);

canvas.addEventListener("keydown", (event) => {
  const centre = () => cursor.map((value) => value + 0.5);
  const move = MOVES[event.key];
  if (move) {
    const last = [rows - 1, columns - 1];
    cursor = cursor.map((value, axis) => Math.min(Math.max(value + move[axis], 0), last[axis]));
    if (event.shiftKey) dab(centre(), true);
  } else if (event.key === " ") dab(centre(), inkAt(cursor));
  else if (event.key === "Enter") find(".vg-redraw").click();
  else return;
  event.preventDefault();
  show();
});

element.addEventListener("click", ({ target }) => {
  if (target.matches(".vg-back")) {
    props.value = earlier[target.dataset.turn];
    tab.querySelector(".vg-start").focus({ preventScroll: true }); // this button goes
  }
  if (!target.matches(".vg-edit")) return;
  const { src, alt } = target.closest("figure").querySelector("img");
  [rows, columns] = JSON.parse(target.dataset.grid);
  // On the same picture, the last try can be mended.
  if (find("img").src !== src) [painted, prompt.value] = [Array(rows * columns).fill(false), alt];
  [cursor, find("img").src] = [[rows >> 1, columns >> 1], src];
  find(".vg-frame").style.cssText = target.closest("figure").firstElementChild.style.cssText;
  [canvas.width, canvas.height] = [columns * SIDE, rows * SIDE];
  dialog.showModal();
  show();
});

find(".vg-cancel").addEventListener("click", () => dialog.close());
find(".vg-clear").addEventListener("click", () => {
  painted.fill(false);
  show();
});
// The form closes the dialog as well.
find("form").addEventListener("submit", () => {
  const turn = earlier.push(interrupted(props.value)) - 1;
  const edit = { turn, picture: find("img").src, cells: painted.map(Number).join("") };
  tab.dispatchEvent(new CustomEvent("vg-redraw", { detail: { edit, prompt: prompt.value } }));
});
