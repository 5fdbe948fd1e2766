// The address is the only state: every control changes it, and every view is drawn from it.

const data = JSON.parse(byId("data").textContent);
const views = [];
data.hosts.forEach((host, index) => (host.index = index));
const computeWords = data.hasCopies ? "compute and copies" : "compute";

const clamp = (index, list) => Math.max(0, Math.min(list.length - 1, index));
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const markCurrent = (element, is) => (is ? element.setAttribute("aria-current", "true") : element.removeAttribute("aria-current"));

/** Of a group that the arrow keys move in, Tab stops at one. */
function moveTabStop(from, to) {
  if (from) from.tabIndex = -1;
  if (to) to.tabIndex = 0;
  return to;
}

/** One host's figures for one step, in nanoseconds. */
function cell(host, column) {
  const [period, compute, wait, other, late] = host.cells[column].map((ms) => ms * 1e6);
  return { period, compute, wait, other, late };
}

function describe(host, column) {
  const { period, compute, wait, other, late } = cell(host, column);
  const lateness = late > 0 ? `; ${time(late)} later than its peers` : "";
  return `${time(period)}: ${computeWords} ${time(compute)}, wait ${time(wait)}, other ${time(other)}${lateness}`;
}

const address = () => new URLSearchParams(location.hash.slice(1));

function link(changes) {
  const next = address();
  for (const [key, value] of Object.entries(changes)) {
    if (value) next.set(key, value);
    else next.delete(key);
  }
  return `#${next}`;
}

/** Typing and arrow keys replace the history's entry, so that Back undoes a click. */
function go(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", link(changes));
  render();
}

/** The heat map keeps its metric, though the new host may have another finding. */
const cellAddress = (host, column) => ({ host: host.name, step: data.steps[column], show: selection().metric });
const choose = (host, column, how) => go(cellAddress(host, column), how);

/** What the address leaves out comes from the finding, or is the typical step and its latest host. */
function selection() {
  const asked = address();
  const named = data.hosts.find((host) => host.name === asked.get("host"));
  const own = named && data.findings.find((finding) => finding.hosts.includes(named.index));
  const finding = data.findings[asked.get("finding") - 1] ?? own ?? data.findings[0];
  let column = data.steps.indexOf(asked.get("step"));
  const missing = [];
  if (asked.has("host") && !named) missing.push(`No steps of a host named “${asked.get("host")}” were compared.`);
  if (asked.has("step") && column < 0) missing.push(`Step ${asked.get("step")} is not in this page.`);
  if (column < 0) column = finding?.column ?? data.typical;
  const host = named ?? data.hosts[finding?.hosts[0]] ?? greatest(data.hosts, (host) => cell(host, column).late);
  const wishes = [asked.get("show"), finding?.metric, "late", "compute"];
  const metric = wishes.find((key) => Object.hasOwn(METRICS, key) && (key !== "late" || data.hasLateness));
  return { finding, host, column, metric, missing };
}

function render() {
  const chosen = data.steps.length ? selection() : {};
  document.querySelectorAll("#findings a").forEach((item, index) => markCurrent(item, data.findings[index] === chosen.finding));
  for (const view of views) view(chosen);
}

function showTimeline() {
  const behavior = matchMedia("(prefers-reduced-motion)").matches ? "auto" : "smooth";
  byId("timeline")?.scrollIntoView({ behavior, block: "nearest" });
}

function hostLink(host, chosen) {
  const href = link({ host: host.name, step: data.steps[chosen.column], show: chosen.metric });
  const name = make("a", { className: host.atFault ? "name slow" : "name", href, title: host.name }, make("bdi", {}, host.name));
  markCurrent(name, host === chosen.host);
  return name;
}

function start() {
  document.querySelectorAll("#findings a").forEach((item, index) => {
    item.onclick = (event) => {
      event.preventDefault();
      go({ finding: index + 1, host: null, step: null, show: null, rows: null });
      showTimeline();
      byId("step-title")?.focus({ preventScroll: true });
    };
  });
  if (data.steps.length) {
    const longest = greatest([...data.hosts, ...data.gaps], (host) => host.name.length).name.length;
    document.body.style.setProperty("--names", `${Math.max(84, Math.min(240, 7.4 * longest + 6))}px`);
    views.push(heatMap(), timeline());
  }
  if (data.flame.length) views.push(flameGraph());
  views.push(hostTable());
  addEventListener("hashchange", render);
  addEventListener("resize", render);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
  render();
  if (address().has("host") || address().has("step")) showTimeline();
}
