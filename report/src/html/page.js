"use strict";
const byId = (id) => document.getElementById(id);
const make = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent }, more);

byId("filter")?.addEventListener("input", ({ target }) => {
  for (const row of document.querySelectorAll("#hosts tbody tr")) {
    row.hidden = !row.cells[0].textContent.includes(target.value);
  }
});

if (byId("heat-data")) heatMap(JSON.parse(byId("heat-data").textContent));

// Lateness is in thousandths of a step. Where hosts outnumber the rows that fit, a row shows the
// latest of its hosts on each step, so that one slow host in thousands is as plain as one in four.
function heatMap({ periodMs, steps, hosts }) {
  const MOST_ROWS = 96;
  const canvas = document.querySelector("#heat canvas");
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const ms = (late) => `${Number(((late * periodMs) / 1000).toPrecision(3))} ms`;
  const slow = hosts.filter((host) => host.slow).flatMap((host) => host.late).filter((late) => late > 40);
  const top = Math.max(100, slow.length ? slow.sort((a, b) => a - b)[Math.floor(slow.length * 0.8)] : 250);
  let shown = hosts;
  let rows, rowHeight;

  function colour(share) {
    const stops = dark.matches
      ? [[36, 41, 50], [104, 62, 58], [214, 92, 58], [255, 178, 128]]
      : [[238, 241, 245], [250, 214, 170], [238, 126, 76], [178, 40, 28]];
    const place = Math.min(share, 0.9999) * 3;
    const [from, to] = stops.slice(Math.floor(place));
    return `rgb(${from.map((value, index) => Math.round(value + (to[index] - value) * (place % 1)))})`;
  }

  const latest = (row, step) => row.reduce((a, b) => (b.late[step] > a.late[step] ? b : a));

  function paint() {
    const scale = devicePixelRatio;
    canvas.style.height = `${rows.length * rowHeight}px`;
    canvas.width = canvas.clientWidth * scale;
    canvas.height = rows.length * rowHeight * scale;
    const context = canvas.getContext("2d");
    const left = (step) => Math.round((step * canvas.width) / steps.length);
    const above = (row) => Math.round(row * rowHeight * scale);
    const gap = rowHeight >= 10 ? Math.round(scale) : 0;
    const columnGap = left(1) >= 6 * scale ? gap : 0;
    rows.forEach((row, index) => {
      steps.forEach((_, step) => {
        context.fillStyle = colour(latest(row, step).late[step] / top);
        const [width, height] = [left(step + 1) - left(step), above(index + 1) - above(index)];
        context.fillRect(left(step), above(index), width - columnGap, height - gap);
      });
      if (startsSlice(index)) context.clearRect(0, above(index) - gap, canvas.width, Math.round(scale) + gap);
    });
  }

  const startsSlice = (index) => index > 0 && rows[index][0].slice !== rows[index - 1][0].slice;

  // Slow hosts get their labels first, and the others fill in where there is room.
  function label() {
    const labels = [];
    const add = (index, text, className, room) => {
      const y = (index + 0.5) * rowHeight;
      if (labels.some((other) => Math.abs(other.y - y) < room)) return;
      const name = make("div", "", { className, title: text, y });
      name.append(make("bdi", text));
      name.style.top = `${y}px`;
      labels.push(name);
    };
    rows.forEach((row, index) => {
      const host = row.find((host) => host.slow);
      if (host) add(index, host.name, "name slow", 14);
    });
    rows.forEach((row, index) => add(index, row[0].name, "name", rowHeight < 14 ? 30 : 14));
    byId("heat-names").replaceChildren(...labels);
  }

  function draw() {
    const size = Math.ceil(shown.length / MOST_ROWS);
    rows = Array.from({ length: Math.ceil(shown.length / size) }, (_, row) => shown.slice(row * size, (row + 1) * size));
    rowHeight = Math.max(4, Math.min(26, Math.floor(400 / rows.length)));
    paint();
    label();
    canvas.style.cursor = size > 1 ? "zoom-in" : "";
    const hint = size > 1 ? [`Each row shows the latest of ${size} hosts: click to open it. `] : [];
    if (shown !== hosts) hint.push(make("button", "All hosts", { onclick: () => ((shown = hosts), draw()) }));
    byId("heat-hint").replaceChildren(...hint);
    document.querySelector(".ramp").style.background = `linear-gradient(90deg, ${[0, 1 / 3, 2 / 3, 1].map(colour)})`;
  }

  function cellAt({ offsetX, offsetY }) {
    const index = (share, list) => Math.max(0, Math.min(list.length - 1, Math.floor(share * list.length)));
    return [rows[index(offsetY / canvas.clientHeight, rows)], index(offsetX / canvas.clientWidth, steps)];
  }

  const tip = byId("tip");
  canvas.onmousemove = (event) => {
    const [row, step] = cellAt(event);
    const { name, slice, late } = latest(row, step);
    const lateness = late[step] ? `${ms(late[step])} late` : "on pace";
    tip.textContent = `${name}${slice === null ? "" : `, slice ${slice}`}\nstep ${steps[step]}: ${lateness}`;
    tip.hidden = false;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onclick = (event) => {
    const [row] = cellAt(event);
    if (row.length > 1) (shown = row), draw();
  };

  const ticks = new Set([0, 0.25, 0.5, 0.75, 1].map((share) => steps[Math.round(share * (steps.length - 1))]));
  byId("heat-steps").append(...[...ticks].map((step, index) => make("span", index ? step : `step ${step}`)));
  byId("heat-top").textContent = `${ms(top)} late`;
  addEventListener("resize", draw);
  dark.addEventListener("change", draw);
  draw();
}
