// One step on a few hosts. A bar is one event under its own name and duration, or says how many it stands for.

const MAX_TRACKS = 6;
const ROW_HEIGHT = 18;
const CLASSES = ["compute", "wait", "other", "holder", "run", "copies"];
// Every collective of a GPU begins so, and a narrow bar would show nothing else.
const KERNEL_PREFIX = /^(void )?(nccl|rccl|msccl)(Dev)?Kernel_/;

function barsOf(lane, step) {
  return lane.bars.map(([sort, row, name, start, duration, events]) => {
    const from = (start * step.periodNs) / data.positions;
    const inside = Math.min(from + duration, step.periodNs) - Math.max(from, 0);
    const many = `${events.toLocaleString("en")} short ${lane.isDevice ? (sort === 1 ? "collectives" : "ops") : "events"}`;
    const isCut = events === 1 && inside < 0.99 * duration - step.periodNs / data.positions;
    const text = events > 1 ? `${many} within ${time(duration)}; the longest is ${data.names[name]}` : `${data.names[name]} ${time(duration)}`;
    const title = isCut ? `${text}, of which ${time(inside)} in this step` : text;
    return { className: CLASSES[sort], row, name: data.names[name], from: Math.max(from, 0), inside, duration, events, many, title, isCut };
  });
}

function timeline() {
  const tracks = byId("tracks");
  let chosen, width;

  // The chosen host, those at fault, and peers from across the job, of its own role if there are enough.
  function shownHosts() {
    if (data.hosts.length <= MAX_TRACKS + 2) return data.hosts;
    const embedded = (host) => chosen.column in host.timelines;
    const atFault = [chosen.finding, ...data.findings].flatMap((finding) => finding?.hosts ?? []).map((host) => data.hosts[host]);
    const shown = new Set([...new Set([chosen.host, ...atFault.filter(embedded)])].slice(0, MAX_TRACKS / 2));
    const others = data.hosts.filter((host) => embedded(host) && !shown.has(host) && !host.atFault);
    const peers = chosen.host.atFault && chosen.finding?.metric === "late" ? others.filter((host) => host.role === chosen.host.role) : [];
    const pool = peers.length ? peers : others;
    const every = Math.ceil(pool.length / (MAX_TRACKS - shown.size));
    pool.forEach((host, index) => index % every === 0 && shown.add(host));
    return data.hosts.filter((host) => shown.has(host));
  }

  // The chosen finding's cause, on the hosts that it blames, or on all if it blames none.
  function causesOn(host) {
    const { hosts = [], cause } = chosen.finding ?? {};
    if (!hosts.length) return cause ? [cause] : [];
    return hosts.includes(host.index) ? [hosts[0] === host.index ? cause : (host.cause ?? cause)] : [];
  }

  // A cause from the hook's samples may join two names, and the first is the one drawn.
  function isCause(name, cause) {
    return cause === name || [" at ", " waiting for "].some((joint) => cause.startsWith(name + joint));
  }

  function lane(source, step, causes, left, length) {
    const bars = barsOf(source, step);
    const rows = 1 + Math.max(...bars.map((bar) => bar.row));
    const element = make("div", { className: "lane", title: source.title, style: { height: `${rows * ROW_HEIGHT - 1}px` } });
    for (const bar of bars) {
      const pixels = (bar.inside / length) * width * 0.85;
      const duration = make("b", {}, ` ${time(bar.duration)}${bar.isCut ? " in all" : ""}`);
      const fits = bar.events === 1 && pixels > 7 * (duration.textContent.length + 7);
      const label = [make("span", {}, bar.events > 1 ? bar.many : bar.name.replace(KERNEL_PREFIX, "")), fits ? duration : ""];
      const style = { left: percent((left + bar.from) / length), width: percent(bar.inside / length), top: `${bar.row * ROW_HEIGHT}px` };
      const item = make("i", { className: bar.className, title: bar.title, style }, ...(pixels > 44 && bar.className !== "run" ? label : []));
      item.classList.toggle("many", bar.events > 1);
      item.classList.toggle("cause", bar.events === 1 && causes.some((cause) => isCause(bar.name, cause)));
      element.append(item);
    }
    return element;
  }

  function absence(host) {
    const held = Object.keys(host.timelines).map(Number);
    const why = host.error ?? "This step of this host is not embedded, to keep the page small.";
    const hint = make("p", { className: "hint" }, `${why} To see it, run `, make("code", {}, "sliceprof export"), " on the session. ");
    if (held.length) {
      const nearest = greatest(held, (column) => -Math.abs(column - chosen.column));
      hint.append(make("button", { onclick: () => choose(host, nearest) }, `Show step ${data.steps[nearest]}`));
    }
    return hint;
  }

  function track(host, origin, length) {
    const [step, figures] = [host.timelines[chosen.column], cell(host, chosen.column)];
    const parts = ["compute", "wait", "other"].map((part) => make("i", { className: part, style: { width: percent(figures[part] / figures.period) } }));
    const stack = make("div", { className: "stack", title: describe(host, chosen.column) }, ...parts);
    const lanes = step?.lanes.map((source) => lane(source, step, causesOn(host), step.endNs - step.periodNs - origin, length)) ?? [absence(host)];
    if (!lanes.length) lanes.push(make("p", { className: "hint" }, "The trace has no event in this step."));
    const className = host === chosen.host && data.hosts.length > 1 ? "track chosen" : "track";
    return [make("div", { className: "who" }, hostLink(host, chosen), stack), make("div", { className }, ...lanes)];
  }

  // What a pointer gets from hovering, for the keyboard and for bars too narrow for a label.
  function listEvents() {
    const step = chosen.host.timelines[chosen.column];
    const bars = (step?.lanes ?? []).flatMap((source) => barsOf(source, step).map((bar) => ({ ...bar, lane: source.title })));
    const longest = bars.filter((bar) => bar.className !== "run").sort((a, b) => b.inside - a.inside).slice(0, 24);
    const detail = byId("step-detail");
    detail.hidden = !longest.length;
    detail.firstElementChild.textContent = `The longest events of ${chosen.host.name} in this step`;
    detail.lastElementChild.replaceChildren(...longest.map((bar) => make("li", {}, bar.title, make("small", {}, bar.lane))));
  }

  const move = (by) => () => choose(chosen.host, clamp(chosen.column + by, data.steps), { replace: true });
  byId("step-before").onclick = move(-1);
  byId("step-after").onclick = move(1);

  return (selected) => {
    [chosen, width] = [selected, tracks.clientWidth];
    const hosts = shownHosts();
    const steps = hosts.flatMap((host) => host.timelines[chosen.column] ?? []);
    const origin = Math.min(...steps.map((step) => step.endNs - step.periodNs));
    const length = Math.max(...steps.map((step) => step.endNs)) - origin;
    const hadFocus = tracks.contains(document.activeElement);
    const ticks = steps.length ? [0, 0.25, 0.5, 0.75, 1].map((share) => [share, time(share * length)]) : [];
    tracks.replaceChildren(...hosts.flatMap((host) => track(host, origin, length)), make("div", { className: "axis" }, ...axis(ticks)));
    if (hadFocus) tracks.querySelector("[aria-current]").focus({ preventScroll: true });

    byId("step-title").textContent = `Step ${data.steps[chosen.column]}`;
    byId("step-figures").textContent = [...chosen.missing, `On ${chosen.host.name} it took ${describe(chosen.host, chosen.column)}.`].join(" ");
    byId("step-before").setAttribute("aria-disabled", chosen.column === 0);
    byId("step-after").setAttribute("aria-disabled", chosen.column === data.steps.length - 1);
    byId("step-cause").hidden = !tracks.querySelector(".cause");
    const some = hosts.length < data.hosts.length ? `${hosts.length} of ${count(data.hosts.length, "host")}. ` : "";
    const clock = data.endsAligned[chosen.column] ? " The steps end far apart, so they are lined up by their ends." : "";
    byId("step-hint").textContent = `${some}Threads above, the busiest device below.${clock}`;
    listEvents();
  };
}
