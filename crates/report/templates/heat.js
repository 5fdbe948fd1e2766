// Where hosts outnumber the rows that fit, a row shows the worst of its hosts on each step, so that
// one slow host in thousands is as plain as one in four.

const MAX_ROWS = 96;
const METRICS = {
  late: ["Late", "Time that a host needed for itself, beyond what its peers needed."],
  compute: ["Compute", "Time in ops that are not collectives, copies included."],
  wait: ["Wait", "Time spent waiting for other hosts."],
  other: ["Other", "Time in which the devices waited for their own host: input, Python, dispatch."],
};

// Light, then dark. Only lateness is red: the others keep the colours that they have in the bars.
const RAMPS = {
  late: [[[250, 214, 170], [238, 126, 76], [178, 40, 28]], [[104, 62, 58], [214, 92, 58], [255, 178, 128]]],
  compute: [[[186, 206, 240], [108, 148, 220], [36, 80, 168]], [[42, 66, 116], [60, 112, 208], [156, 190, 255]]],
  wait: [[[252, 230, 180], [242, 182, 76], [176, 110, 8]], [[96, 78, 44], [190, 140, 52], [255, 208, 120]]],
  other: [[[196, 204, 218], [134, 146, 168], [66, 78, 100]], [[70, 81, 99], [122, 136, 160], [200, 210, 226]]],
};

function heatColour(metric, share) {
  const isDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const stops = [isDark ? [36, 41, 50] : [238, 241, 245], ...RAMPS[metric][Number(isDark)]];
  const place = Math.min(share, 0.9999) * 3;
  const [from, to] = stops.slice(Math.floor(place));
  return `rgb(${from.map((value, index) => Math.round(value + (to[index] - value) * (place % 1)))})`;
}

/** One long pause must not wash out a host that is a little late on every step, so the scale may clip. */
function heatScale(metric, period) {
  const rows = data.hosts.map((host) => data.steps.map((_, column) => cell(host, column)[metric]));
  const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
  const [most, steady] = [highest(rows.map(highest)), highest(rows.map(median))];
  const top = steady > period / 25 ? Math.min(most, 2 * steady) : most;
  return { rows, most, top: Math.max(top, metric !== "late" ? period : period / (steady > period / 25 ? 10 : 4)) };
}

/** The hosts in order of rank, with those that have no figures in their places. */
function everyHost() {
  const gaps = Map.groupBy(data.gaps, (gap) => gap.place);
  const all = [...data.hosts.flatMap((host) => [...(gaps.get(host.index) ?? []), host]), ...(gaps.get(data.hosts.length) ?? [])];
  all.forEach((host, position) => (host.position = position));
  return all;
}

const hasFigures = (host) => "cells" in host;

function heatMap() {
  const canvas = document.querySelector("#heat canvas");
  const periods = data.steps.map((_, column) => median(data.hosts.map((host) => cell(host, column).period)));
  const longest = Math.max(...periods);
  const everyone = everyHost();
  const scales = {};
  let shown = everyone;
  let rows, rowHeight, scale, chosen, painted;

  const value = (host, column) => (hasFigures(host) ? scale.rows[host.index][column] : -1);
  const worst = (row, column) => greatest(row, (host) => value(host, column));
  const rowOf = (host) => (shown[host.position - shown[0].position] ? Math.floor((host.position - shown[0].position) / rows[0].length) : -1);
  const startsSlice = (index) => index > 0 && rows[index][0].slice !== rows[index - 1][0].slice;

  function paint(metric) {
    const ratio = devicePixelRatio;
    canvas.style.height = `${rows.length * rowHeight}px`;
    canvas.width = canvas.clientWidth * ratio;
    canvas.height = rows.length * rowHeight * ratio;
    const context = canvas.getContext("2d");
    const colours = Array.from({ length: 101 }, (_, level) => heatColour(metric, level / 100));
    const left = (column) => Math.round((column * canvas.width) / data.steps.length);
    const above = (row) => Math.round(row * rowHeight * ratio);
    const gap = rowHeight >= 10 ? Math.round(ratio) : 0;
    const columnGap = left(1) >= 6 * ratio ? Math.round(ratio) : 0;
    rows.forEach((row, index) => {
      data.steps.forEach((_, column) => {
        context.fillStyle = colours[clamp(Math.round((100 * value(worst(row, column), column)) / scale.top), colours)];
        const [width, height] = [left(column + 1) - left(column), above(index + 1) - above(index)];
        context.fillRect(left(column), above(index), Math.max(1, width - columnGap), height - gap);
      });
      if (startsSlice(index)) context.clearRect(0, above(index) - gap, canvas.width, Math.round(ratio) + gap);
    });
    const hatch = (index) => make("i", { className: "gap", style: { top: `${index * rowHeight}px`, height: `${rowHeight - 1}px` } });
    byId("heat-hatching").replaceChildren(...rows.flatMap((row, index) => (row.every(hasFigures) ? [] : hatch(index))));
    byId("heat-periods").classList.toggle("roomy", columnGap > 0);
    document.querySelector(".ramp").style.background = `linear-gradient(90deg, ${[0, 33, 67, 100].map((level) => colours[level])})`;
    const clipped = scale.most > 1.005 * scale.top;
    byId("heat-top").textContent = time(scale.top) + (clipped ? ` or more; the most is ${time(scale.most)}` : "");
  }

  const gapName = (gap) => make("span", { className: "name absent", title: `${gap.name}: ${gap.state}` }, make("bdi", {}, gap.name));

  // Hosts at fault get their labels first, worst first, and may move a line to find room. The others fill in.
  function label() {
    const labels = [];
    const add = (host, room, mayMove) => {
      const wanted = (rowOf(host) + 0.5) * rowHeight;
      if (wanted < 0 || labels.some((other) => other.owner === host)) return;
      const isNear = (y) => (other) => Math.abs(other.y - y) < room;
      const rival = labels.find(isNear(wanted));
      const y = rival && mayMove ? rival.y + room * Math.sign(host.position - rival.owner.position) : wanted;
      if (Math.abs(y - wanted) > room || labels.some(isNear(y))) return;
      const name = Object.assign(hasFigures(host) ? hostLink(host, chosen) : gapName(host), { y, owner: host, tabIndex: -1 });
      name.style.top = `${y}px`;
      labels.push(name);
    };
    for (const host of data.findings.flatMap((finding) => finding.hosts).slice(0, 200)) add(data.hosts[host], 14, true);
    add(chosen.host, 14, true);
    for (const gap of data.gaps.slice(0, 200)) add(gap, 14, true);
    for (const row of rows) add(row[0], rowHeight < 14 ? 30 : 14);
    byId("heat-names").replaceChildren(...labels);
  }

  const columnAt = (element, { clientX }) => {
    const box = element.getBoundingClientRect();
    return clamp(Math.floor(((clientX - box.left) / box.width) * data.steps.length), data.steps);
  };
  const rowAt = ({ offsetY }) => rows[clamp(Math.floor(offsetY / rowHeight), rows)];

  // A host with no figures has only its line in the table.
  function open(row, column) {
    const host = worst(row, column);
    const opened = row.length > 1 ? { rows: `${row[0].position}-${row.at(-1).position}` } : {};
    if (hasFigures(host)) return go({ ...cellAddress(host, column), ...opened });
    go({ filter: row.map((gap) => gap.name).join(", ") });
    byId("hosts").scrollIntoView();
  }

  tooltip(canvas, (event) => {
    const [row, column] = [rowAt(event), columnAt(canvas, event)];
    const title = (host) => `${host.name}${host.slice === null ? "" : `, slice ${host.slice}`}`;
    const figures = [worst(row, column)].filter(hasFigures).map((host) => `${title(host)}, step ${data.steps[column]}\n${describe(host, column)}`);
    const gaps = row.filter((host) => !hasFigures(host)).map((gap) => `${title(gap)}: ${gap.state}`);
    return [...figures, ...gaps.slice(0, 4)].join("\n");
  });
  canvas.onclick = (event) => open(rowAt(event), columnAt(canvas, event));
  canvas.onkeydown = (event) => {
    const all = data.steps.length;
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -all], End: [0, all] }[event.key];
    const row = rowOf(chosen.host);
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (move) {
      const column = clamp(chosen.column + move[1], data.steps);
      const ahead = { 1: rows.slice(row + 1), [-1]: rows.slice(0, row).reverse() }[move[0]]?.find((row) => row.some(hasFigures));
      choose(ahead ? worst(ahead, column) : chosen.host, column, { replace: true });
    } else if (event.key === "Enter") {
      if (rows[row].length > 1) open(rows[row], chosen.column);
      else showTimeline();
    } else if (event.key === "Escape") byId("heat-all").click();
    else return;
    event.preventDefault();
  };
  byId("heat-all").onclick = () => {
    go({ rows: null });
    canvas.focus();
  };

  const strip = byId("heat-periods");
  strip.append(...periods.map((period) => make("i", { style: { height: percent(period / longest) } })));
  tooltip(strip, (event) => `Step ${data.steps[columnAt(strip, event)]} took ${time(periods[columnAt(strip, event)])}`);
  strip.onclick = (event) => choose(worst(shown, columnAt(strip, event)), columnAt(strip, event));
  byId("heat-longest").append("step time,", make("br"), `up to ${time(longest)}`);
  const every = Math.ceil(data.steps.length / 7);
  const ticks = data.steps.map((step, column) => [(column + 0.5) / data.steps.length, step]);
  byId("heat-steps").append(...axis(ticks.filter((_, column) => column % every === 0)));
  const buttons = Object.entries(METRICS).map(([key, [title]]) => make("button", { value: key, onclick: () => go({ show: key }) }, title));
  byId("heat-gaps").hidden = !data.gaps.length;
  byId("heat-metrics").append(...buttons.filter((button) => button.value !== "late" || data.hasLateness));

  return (selected) => {
    chosen = selected;
    const { metric } = chosen;
    scale = scales[metric] ??= heatScale(metric, median(periods));
    const [first, last] = (address().get("rows") ?? "").split("-").map(Number);
    shown = everyone.slice(first, last + 1);
    if (!shown.includes(chosen.host)) shown = everyone;
    const size = Math.ceil(shown.length / MAX_ROWS);
    rows = Array.from({ length: Math.ceil(shown.length / size) }, (_, row) => shown.slice(row * size, (row + 1) * size));
    rowHeight = Math.max(4, Math.min(24, Math.floor(340 / rows.length)));
    const picture = [metric, shown[0].position, shown.length, canvas.clientWidth, devicePixelRatio, heatColour(metric, 0)].join();
    if (painted !== picture) paint(metric);
    painted = picture;
    label();

    Object.assign(byId("heat-cursor").style, {
      left: percent(chosen.column / data.steps.length),
      width: percent(1 / data.steps.length),
      top: `${rowOf(chosen.host) * rowHeight}px`,
      height: `${rowHeight}px`,
    });
    [...strip.children].forEach((bar, column) => bar.classList.toggle("chosen", column === chosen.column));
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === metric);
    byId("heat-all").hidden = shown === everyone;
    const grouped = size > 1 ? ` Each row shows the highest of ${size} hosts; click it or press Enter to open it.` : "";
    const sampled = data.steps.length < data.allSteps ? ` To keep it small, the page holds ${data.steps.length} of the ${data.allSteps} steps.` : "";
    byId("heat-hint").textContent = METRICS[metric][1] + grouped + sampled;
  };
}
