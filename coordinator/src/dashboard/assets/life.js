// A job's life on one time axis: its step time, and under that a map of its ranks.

const SPANS = { "10m": 600e3, "2h": 7200e3, "24h": 86400e3 };
const TICKS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800].map((s) => s * 1e3);
/** A cell's level where a rank did not report. Any other is a percentage. */
const SILENT = 255;

function timeScale(job) {
  const end = job.state === "gone" ? job.heard : job.now;
  const born = Math.min(job.attempts[0]?.began ?? end, job.history[0]?.[0] ?? end, job.incidents[0]?.time ?? end, end - 1e3);
  const begin = Math.max(born, end - (SPANS[route().query.get("span")] ?? Infinity));
  const x = (at) => (at - begin) / (end - begin);
  const place = (from, to) => ({ left: percent(Math.min(0.997, x(from))), width: percent(x(to) - x(from)) });
  return { born, begin, end, x, place, at: (part) => begin + part * (end - begin) };
}

function timeAxis({ begin, end, x }) {
  const tick = TICKS.find((tick) => (end - begin) / tick <= (innerWidth < 720 ? 3 : 8)) ?? TICKS.at(-1);
  const options = tick >= 86400e3 ? { month: "short", day: "numeric" }
    : { weekday: end - begin > 86400e3 ? "short" : undefined, hour: "2-digit", minute: "2-digit", second: tick < 60e3 ? "2-digit" : undefined, hourCycle: "h23" };
  const [format, zone, ticks] = [new Intl.DateTimeFormat(undefined, options), new Date(begin).getTimezoneOffset() * 60e3, []];
  for (let at = Math.ceil((begin - zone) / tick) * tick + zone; at <= end; at += tick) ticks.push([x(at), format.format(at)]);
  return part("div", { className: "axis" }, axis(ticks.filter(([part]) => part > 0.03 && part < 0.95)));
}

function svg(name, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

function mark(job, incident, scale, style = {}) {
  const attributes = { "aria-label": incident.brief, "data-tip": `${incident.brief}\n${date(incident.time)}, for ${lasting(incident.duration_ms)}` };
  style = { ...scale.place(incident.time, incident.time + incident.duration_ms), ...style };
  // The list of incidents has the same links, for the keyboard.
  return part("a", { className: `mark ${TONES[incident.kind]}`, href: incidentAddress(job.job, incident), tabIndex: -1, style, attributes });
}

function paceChart(job, scale, incidents) {
  const samples = job.history.filter(([at]) => at >= scale.begin);
  const slowest = Math.max(1e-3, ...samples.map(([, , length]) => length));
  const digit = 10 ** Math.floor(Math.log10(slowest));
  const top = 1.25 * digit * Math.ceil(slowest / digit);
  // The line breaks where the job did not step.
  const stops = [...job.attempts.map((one) => one.began), ...incidents.filter((one) => one.kind !== "slowdown").map((one) => one.time + one.duration_ms / 2)];
  const point = ([at, , length], index) => {
    const isJoined = index && !stops.some((stop) => samples[index - 1][0] < stop && stop <= at);
    return `${isJoined ? "L" : "M"}${scale.x(at).toFixed(4)} ${(1 - length / top).toFixed(4)}${isJoined ? "" : "h0"}`;
  };
  const lines = [svg("path", { class: "rule", d: "M0 .2H1M0 .6H1" }), svg("path", { d: samples.map(point).join("") })];
  const restart = (attempt, index) => {
    const next = job.attempts[index + 2]?.began ?? scale.end;
    return [
      part("i", { className: "restart gap", style: scale.place(job.attempts[index].ended ?? attempt.began, attempt.began) }),
      scale.x(next) - scale.x(attempt.began) > 90 / innerWidth && part("span", { className: "attempt", style: { left: percent(scale.x(attempt.began)) } }, `attempt ${attempt.number}`),
    ];
  };
  const label = (height) => part("span", { style: { bottom: `calc(${percent(height)} - 6px)` } }, ms(top * height));
  const picture = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": "Step time" }, ...lines);
  return [
    part("div", { className: "scale" }, samples.length > 0 && [0.4, 0.8].map(label)),
    part("div", { id: "pace", className: "plot" }, picture, job.attempts.slice(1).map(restart), incidents.map((one) => mark(job, one, scale))),
  ];
}

/** The level of the deepest colour. */
const hottest = ({ columns }) => (columns.some((cells) => cells.some(([level]) => level > 50 && level !== SILENT)) ? 100 : 50);

function rankMap(job, scale, incidents) {
  const { began, interval_ms, columns, ranks, ranks_per_row } = job.map;
  const rows = Math.ceil(ranks / ranks_per_row);
  const height = Math.min(256, rows * 16);
  const canvas = part("canvas", { width: columns.length, height: rows, style: scale.place(began, began + interval_ms * columns.length) });
  const blame = (incident) => incident.ranks.filter((rank) => rank < ranks).map((rank) =>
    mark(job, incident, scale, { top: `min(${percent(Math.floor(rank / ranks_per_row) / rows)}, 100% - 4px)`, height: percent(1 / rows) }));
  const labelled = rows <= 16 ? [...Array(rows).keys()] : [0, 1, 2, 3, 4].map((quarter) => Math.round((quarter * (rows - 1)) / 4));
  const label = (row) => part("span", { style: { top: `calc(${percent((row + 0.5) / rows)} - 6px)` } }, whole(row * ranks_per_row));
  const legend = part("span", { className: "legend" }, part("span", {}, "devices wait: 0", part("i", { className: "ramp" }), `${hottest(job.map)}%`),
    part("span", {}, part("i", { className: "silent" }), "not heard"), ranks_per_row > 1 && `each row is the worst of ${ranks_per_row} ranks`);
  return [
    part("h3", {}, "Ranks", legend),
    part("div", { className: "scale" }, labelled.map(label)),
    part("div", { id: "map", className: "plot", style: { height: `${height}px` } }, canvas, incidents.map(blame)),
  ];
}

function lifeCard(job) {
  const scale = timeScale(job);
  const incidents = job.incidents.filter((one) => one.time + one.duration_ms >= scale.begin);
  const chosen = route().query.get("span") ?? "";
  const spans = Object.keys(SPANS).filter((span) => SPANS[span] < scale.end - scale.born);
  const choice = (span) => part("button", { type: "button", ariaPressed: String(span === chosen), attributes: { "data-go": withQuery("span", span) } }, span || "all");
  const key = (className, name) => part("span", {}, part("i", { className }), name);
  const legend = part("span", { className: "legend" }, key("key stalled", "hang or crash"), key("key bottleneck", "slowdown"), key("key", "pause"), key("gap", "restart"));
  return card("life", "Step time", [legend, spans.length > 0 && part("div", { className: "switch" }, [...spans, ""].map(choice))],
    part("div", { className: "chart" }, paceChart(job, scale, incidents), job.map && rankMap(job, scale, incidents), timeAxis(scale)));
}

/** What a page cannot hold as elements: the map's pixels, and the tooltips. */
function paintLife(job) {
  const scale = timeScale(job);
  const describe = (element, text) => tooltip(element, (event) => {
    const box = element.getBoundingClientRect();
    return event.target.dataset.tip ?? text(scale.at((event.clientX - box.left) / box.width), (event.clientY - box.top) / box.height);
  });
  describe(byId("pace"), (at) => {
    if (!job.history.length) return "No step has been timed.";
    const [when, step, length] = greatest(job.history, ([when]) => -Math.abs(when - at));
    return `Step ${whole(step)}: ${ms(length)}\n${date(when)}`;
  });
  if (!job.map) return;
  const { began, interval_ms, columns, ranks_per_row } = job.map;
  const canvas = byId("map").firstChild;
  const image = new ImageData(canvas.width, canvas.height);
  const most = hottest(job.map);
  columns.forEach((cells, x) => cells.slice(0, canvas.height).forEach(([level], y) =>
    image.data.set(level === SILENT ? [128, 128, 128, 170] : [227, 140, 20, 24 + (231 * level) / most], 4 * (y * canvas.width + x))));
  canvas.getContext("2d").putImageData(image, 0, 0);
  describe(byId("map"), (at, down) => {
    const row = Math.floor(down * canvas.height);
    const [level, offset] = columns[Math.floor((at - began) / interval_ms)]?.[row] ?? [];
    if (level == null) return `Nothing was recorded.\n${date(at)}`;
    return `Rank ${whole(row * ranks_per_row + offset)} ${level === SILENT ? "did not report" : `kept its devices waiting for ${level}% of the time`}\n${date(at)}`;
  });
}
