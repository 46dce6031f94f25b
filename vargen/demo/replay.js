// Replays a race: uncovers each lane's image and map as its measured steps go by.
// It continues `stage.js`.

let current = 0; // a newer replay ends the one before

// Copy the cells that had settled by `step`. `grid` holds each cell's step, or 0 for none.
function uncover(context, source, grid, step) {
  const { width, height } = context.canvas;
  const x = (column) => Math.round((column * width) / grid[0].length);
  const y = (row) => Math.round((row * height) / grid.length);
  context.save();
  context.beginPath();
  grid.forEach((cells, row) =>
    cells.forEach((settled, column) => {
      if (settled && settled <= step)
        context.rect(x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row));
    }),
  );
  context.clip();
  context.imageSmoothingEnabled = false;
  context.drawImage(source, 0, 0, width, height);
  context.restore();
}

// A coarse scale is shown as the finished image at that scale's resolution.
function mosaic(image, grid) {
  const small = new OffscreenCanvas(grid[0].length, grid.length);
  const context = small.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, small.width, small.height);
  return small;
}

async function prepare(frame, grids) {
  const image = frame.querySelector("img");
  const canvas = frame.querySelector("canvas");
  await image.decode();
  [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
  const context = canvas.getContext("2d");
  const sources = grids.map((grid, i) => (i < grids.length - 1 ? mosaic(image, grid) : image));
  return (step) => grids.forEach((grid, i) => uncover(context, sources[i], grid, step));
}

async function prepareLane(lane) {
  const { times, layers, map } = JSON.parse(lane.dataset.replay);
  const [image, chart] = lane.querySelectorAll(".vg-frame");
  const painters = await Promise.all([prepare(image, layers), prepare(chart, [map])]);
  let painted = 0;
  return (seconds) => {
    const step = times.findLastIndex((time) => time <= seconds) + 1;
    if (step !== painted) painters.forEach((paint) => paint(step));
    painted = step;
    lane.querySelector(".vg-steps").textContent = step;
    lane.querySelector(".vg-seconds").textContent = Math.min(seconds, times.at(-1)).toFixed(3);
    lane.classList.toggle("vg-playing", step < times.length);
    return step < times.length;
  };
}

async function play(pace) {
  const own = ++current;
  const lanes = await Promise.all([...element.querySelectorAll(".vg-lane")].map(prepareLane));
  if (own !== current) return;
  for (const button of element.querySelectorAll("button[data-pace]"))
    button.setAttribute("aria-pressed", Number(button.dataset.pace) === pace);
  const start = performance.now();
  const tick = () => {
    if (own !== current) return;
    const seconds = (performance.now() - start) / 1000 / pace;
    if (lanes.map((show) => show(seconds)).includes(true)) requestAnimationFrame(tick);
  };
  tick();
}

element.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-pace]");
  if (button) play(Number(button.dataset.pace));
});

watch("value", () => {
  current++;
  const stage = element.querySelector(".vg-stage[data-pace]");
  const verdict = [...element.querySelectorAll(".vg-comparison p")].map((one) => one.textContent);
  tab.querySelector(".vg-spoken").textContent = verdict.join(". ");
  if (!stage) return;
  stage.querySelector(".vg-comparison").scrollIntoView({ block: "nearest" });
  if (!matchMedia("(prefers-reduced-motion: reduce)").matches) play(Number(stage.dataset.pace));
});
