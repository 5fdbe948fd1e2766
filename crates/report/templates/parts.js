// What the report's page and the dashboard are both made of.

const byId = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

const percent = (share) => `${100 * share}%`;
const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
const greatest = (list, measure) => list.reduce((a, b) => (measure(b) > measure(a) ? b : a));

const UNITS = [[999.5e3, 1e3, "µs"], [999.5e6, 1e6, "ms"], [180e9, 1e9, "s"], [3600e9, 60e9, "min"], [Infinity, 3600e9, "h"]];

function time(ns) {
  if (!(ns >= 0.5)) return "0 ms";
  const [, size, unit] = UNITS.find(([limit]) => ns <= limit);
  return `${(ns / size).toFixed((ns / size < 99.95) + (ns / size < 9.995))} ${unit}`;
}

function tooltip(element, textAt) {
  const tip = byId("tip");
  element.onmousemove = (event) => {
    tip.textContent = textAt(event);
    tip.hidden = false;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 4)}px`;
  };
  element.onmouseleave = () => (tip.hidden = true);
}

function axis(ticks) {
  return ticks.map(([share, text]) => {
    const shift = share < 0.01 ? 0 : share > 0.99 ? -1 : -0.5;
    return make("span", { style: { left: percent(share), translate: percent(shift) } }, text);
  });
}
