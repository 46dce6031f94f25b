// The panel of results. Gradio runs this once, with `element`, `props` and `watch` in scope.

const tab = element.closest(".vg-tab");

// The panel's HTML, with what was under way marked as stopped.
function interrupted(html) {
  const { body } = new DOMParser().parseFromString(html, "text/html");
  const stage = body.querySelector("[data-state=running], [data-state=waiting]");
  if (!stage) return html;
  stage.dataset.state = "stopped";
  stage.querySelector(".vg-state").textContent = "Stopped";
  stage.querySelector(".vg-empty p")?.replaceChildren("The race was stopped.");
  return body.innerHTML;
}

tab.addEventListener("vg-lost", () => (props.value = interrupted(props.value)));
