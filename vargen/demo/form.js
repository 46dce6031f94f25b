// A tab's form. No reply from the server ever changes what a visitor typed.
// Gradio runs this once, with `element` and `trigger` in scope.

const MAX_SENT = 4096; // longer than any text that the server accepts
const POLL_MS = 1000;
const tab = element.closest(".vg-tab");
const find = (selector) => tab.querySelector(selector);
const all = (selector) => [...tab.querySelectorAll(selector)];
const form = find("form[data-presets]");
const presets = JSON.parse(form.dataset.presets);
const { prompt, model } = form.elements;
const pickers = all(".vg-method").map((row) => [...row.querySelectorAll("select, input, .vg-card")]);
// What the visitor put in each control. It shows wherever it fits, and elsewhere the default does.
const typed = new Map();

const clip = (text) => text.slice(0, MAX_SENT);
const methodString = ([{ value }, options]) =>
  clip([value, options.value.trim()].filter(Boolean).join(value.includes(":") ? "," : ":"));

async function explain(picker) {
  const [card, headers] = [picker[2], { "Content-Type": "application/json" }];
  const body = (card.asked = JSON.stringify({ data: [methodString(picker), model.value] }));
  const reply = await fetch("gradio_api/run/explain", { method: "POST", headers, body })
    .then((response) => response.json())
    .catch(() => null);
  if (body !== card.asked) return; // replies may overtake each other
  const open = card.querySelector("[open]");
  card.innerHTML = reply?.data?.[0] ?? "";
  card.querySelector("details")?.toggleAttribute("open", Boolean(open));
}

function followMethod(picker) {
  const [list, options] = picker;
  const { keys, drafts } = presets[model.value].methods[list.value];
  const pairs = (typed.get(options) ?? "").split(",");
  const keyOf = (pair) => pair.split("=")[0].trim().toLowerCase().replaceAll("-", "_");
  const draft = pairs.find((pair) => keyOf(pair) === "draft")?.split("=")[1]?.trim();
  const drafted = keys.includes("draft") && Object.hasOwn(drafts, draft);
  const fitting = drafted ? [...keys, ...drafts[draft]] : keys.filter((key) => key !== "draft");
  options.value = pairs.filter((pair) => fitting.includes(keyOf(pair))).join(",");
  explain(picker);
}

function followModel() {
  const preset = presets[model.value];
  prompt.value = typed.get(prompt) || preset.prompt;
  find(".vg-examples").innerHTML = preset.examples;
  find(".vg-about").innerHTML = preset.about;
  for (const row of all(".vg-slider")) {
    const [box, range] = row.querySelectorAll("input");
    const { min, max, step, value } = preset.sliders[box.name] ?? {};
    box.disabled = value === undefined;
    const own = parseFloat(typed.get(box));
    for (const input of box.disabled ? [] : [box, range])
      Object.assign(input, { min, max, step, value: min <= own && own <= max ? own : value });
  }
  pickers.forEach((picker, i) => {
    const [list, choices] = [picker[0], Object.keys(preset.methods)];
    const own = typed.get(list) ?? "";
    list.replaceChildren(...choices.map((choice) => new Option(choice)));
    // A method outlasts a drafter that was the last model's.
    list.value = [own, own.split(":")[0], preset.usual[i]].find((one) => choices.includes(one));
    followMethod(picker);
  });
}

// The best match comes first: a whole name, a word of a name, a word of a hint, a part of a name.
function search(box) {
  const wanted = box.value.trim().toLowerCase();
  const tests = [
    (name) => name === wanted,
    (name) => ` ${name} `.includes(` ${wanted} `),
    (name) => name.includes(wanted),
  ];
  const [list, status] = box.parentElement.querySelectorAll(".vg-chips, p");
  const ranked = [...list.children].map((chip) => {
    const { synonyms = [], hints = [] } = JSON.parse(chip.dataset.names);
    const names = [chip.textContent, ...synonyms];
    const first = (texts) => (test) => texts.find((text) => test(text.toLowerCase()));
    const [same, word, part] = tests.map(first(names));
    const matches = [same, word, first(hints)(tests[1]), part];
    const rank = matches.findIndex(Boolean);
    chip.hidden = rank < 0;
    if (rank < 0 || matches[rank] === names[0]) delete chip.dataset.why;
    else chip.dataset.why = matches[rank];
    return { chip, rank };
  });
  ranked.sort((a, b) => a.rank - b.rank || a.chip.textContent.localeCompare(b.chip.textContent));
  list.append(...ranked.map(({ chip }) => chip));
  status.textContent = ranked.at(-1).rank < 0 ? "No match. Try another word." : "";
}

let presses = 0; // that have not been answered in full
let watching = false;

function count(change) {
  presses = Math.max(0, presses + change);
  find(".vg-start").setAttribute("aria-busy", presses > 0);
}

// Gradio never ends an event whose stream has broken, so a busy tab asks after the server.
async function watchServer() {
  if (watching) return;
  watching = true;
  for (let misses = 0; presses > 0; ) {
    await new Promise((wake) => setTimeout(wake, POLL_MS));
    const reply = await fetch("gradio_api/app_id", { cache: "no-store" }).catch(() => null);
    misses = reply?.ok ? 0 : misses + 1;
    if (misses > 1 && presses > 0) tab.dispatchEvent(new Event("vg-lost"));
  }
  watching = false;
}

function start({ edit = null, ...changes } = {}) {
  const fields = { ...Object.fromEntries(new FormData(form)), ...changes };
  for (const key in fields) fields[key] = clip(fields[key]);
  trigger("submit", { fields, methods: pickers.map(methodString), edit });
  count(1);
  watchServer();
  const [actions, output] = [".vg-actions", ".vg-output"].map(find);
  const { top } = output.getBoundingClientRect();
  const behavior = matchMedia("(prefers-reduced-motion: reduce)").matches ? "auto" : "smooth";
  if (top > actions.getBoundingClientRect().top) {
    if (matchMedia("(pointer: coarse)").matches) document.activeElement.blur(); // the keyboard
    actions.scrollIntoView({ behavior }); // in one column, the result follows the buttons
  } else if (top < 0) output.scrollIntoView({ behavior });
}

tab.addEventListener("vg-redraw", ({ detail }) => start(detail));
tab.addEventListener("vg-ended", () => count(-1));
tab.addEventListener("vg-lost", () => count(-Infinity));

form.addEventListener("submit", (event) => {
  event.preventDefault();
  start();
});

form.addEventListener("input", ({ target }) => {
  if (target.type === "search") return search(target);
  const controls = target.closest(".vg-slider")?.querySelectorAll("input") ?? [target];
  for (const control of controls) {
    if (control !== target) control.value = target.value;
    typed.set(control, target.value);
  }
});

form.addEventListener("change", ({ target }) => {
  if (target === model) followModel();
  for (const picker of pickers) {
    if (target === picker[0]) followMethod(picker);
    if (target === picker[1]) explain(picker);
  }
});

form.addEventListener("keydown", (event) => {
  const { target } = event;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (!target.matches("input, textarea")) return;
  event.preventDefault();
  if (target.type === "search") find(".vg-subjects .vg-chip:not([hidden])")?.click();
  else if (!event.repeat) start();
});

tab.addEventListener("click", ({ target }) => {
  const subjects = find(".vg-subjects");
  if (target.matches(".vg-stop")) trigger("stop");
  else if (target.matches(".vg-chip")) {
    typed.set(prompt, (prompt.value = target.textContent));
    if (!subjects?.contains(target)) return;
    subjects.open = false;
    find(".vg-start").focus();
  } else if (target.matches(".vg-browse")) {
    if (subjects) subjects.open = true;
    (subjects?.querySelector("input") ?? prompt).focus();
  } else if (target.matches(".vg-defaults")) {
    for (const input of all(".vg-sampling .vg-slider input")) typed.delete(input);
    followModel();
  }
});

followModel();
