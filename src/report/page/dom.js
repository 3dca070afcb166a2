// Building the page. Children are nodes or plain text: nothing from a run is ever parsed as markup.

const byId = (id) => document.getElementById(id);

// element("td.left.mono", "text", node), without the children that are null or false.
function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const swatch = (run) => styled(element("span.swatch"), { background: `var(--${run.colour})` });
const setPressed = (button, pressed) => button.setAttribute("aria-pressed", pressed);

// Makes the button a switch, and calls `changed` with each new state.
function toggle(button, pressed, changed) {
  setPressed(button, pressed);
  button.onclick = () => {
    pressed = !pressed;
    setPressed(button, pressed);
    changed(pressed);
  };
  return button;
}

// A slider over `count` things, which starts at the last. `chosen` shows one, and returns its name.
function stepper(count, chosen) {
  const slider = Object.assign(element("input"), { type: "range", min: 0, max: count - 1, hidden: count < 2 });
  const name = element("output");
  slider.value = count - 1;
  slider.oninput = () => (name.textContent = chosen(slider.valueAsNumber));
  slider.oninput();
  return element("label.note", name, " ", slider);
}

// Clears a canvas, and returns a context that counts in CSS pixels and is as sharp as the screen.
function freshContext(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  return context;
}

function showTooltip(event, ...children) {
  const GAP = 16;
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...children);
  Object.assign(tooltip.style, { left: 0, top: 0 });
  tooltip.hidden = false;
  const beside = (at, size, room) => Math.max(0, at + GAP + size < room ? at + GAP : at - GAP - size);
  tooltip.style.left = `${beside(event.clientX, tooltip.offsetWidth, document.documentElement.clientWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, tooltip.offsetHeight, innerHeight)}px`;
}

const hideTooltip = () => (byId("tooltip").hidden = true);
