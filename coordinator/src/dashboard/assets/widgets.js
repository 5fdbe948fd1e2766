// What the views are made of. Every text enters the page as a text node.

const ms = (value) => (value == null ? "" : time(value * 1e6));
const lasting = (value) => (value >= 48 * 3600e3 ? `${(value / 86400e3).toFixed(1)} days` : ms(value));
const NUMBER = new Intl.NumberFormat("en");
const whole = (value) => (value == null ? "" : NUMBER.format(value));
const share = (value) => (value == null ? "" : `${Math.round(100 * value)}%`);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const DATE = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
const date = (at) => DATE.format(at);

const jobAddress = (job) => `#/jobs/${encodeURIComponent(job)}`;
const incidentAddress = (job, incident) => `${jobAddress(job)}/incidents/${incident.time}`;
const captureAddress = (job, id) => `${jobAddress(job)}/captures/${encodeURIComponent(id)}`;

const TONES = { hang: "stalled", crash: "stalled", slowdown: "bottleneck", pause: "quiet" };
const CAUSES = {
  training: "training", startup: "start-up", compilation: "compilation", input: "input", checkpoint: "checkpoints",
  evaluation: "evaluation", host: "waits for Python", stalled: "stalled", restart: "restarts", redone: "steps redone",
};

/** As `make`, but leaves out children that are absent, and takes lists of them. */
function part(tag, properties, ...children) {
  const { attributes = {}, ...rest } = properties;
  const element = make(tag, rest, ...children.flat(3).filter((child) => child || child === 0));
  for (const [name, value] of Object.entries(attributes)) if (value) element.setAttribute(name, value);
  return element;
}

const anchor = (href, ...text) => part("a", { href }, text);
const hint = (...text) => part("p", { className: "hint" }, text);
const empty = (text) => part("p", { className: "empty" }, text);
const tag = (tone, text) => part("span", { className: `tag ${tone}` }, text);
const action = (name, text) => part("button", { type: "button", attributes: { "data-action": name } }, text);
const withCode = (text) => text.split("`").map((piece, index) => (index % 2 ? part("code", {}, piece) : piece));
const card = (id, title, controls, ...body) => part("section", { id }, part("header", {}, part("h2", {}, title), controls), body);

function summary({ tone = "", verdict, controls, title }, ...body) {
  const top = part("header", {}, part("span", { className: "verdict" }, verdict), controls);
  return part("section", { id: "summary", className: tone }, top, part("h1", { tabIndex: -1 }, title), body);
}

function figures(pairs, ...beside) {
  const figure = ([value, label]) => part("div", {}, part("dt", {}, label), part("dd", {}, value));
  return part("div", { className: "figures" }, part("dl", {}, pairs.filter(([value]) => value).map(figure)), beside);
}

/** `parts` are each a class, a name and milliseconds. */
function stack(parts, total = sum(parts.map(([, , length]) => length))) {
  const bar = ([className, name, length]) => part("i", { className, title: `${name} ${lasting(length)}`, style: { width: percent(length / total) } });
  return part("div", { className: "stack" }, parts.map(bar));
}

function split(title, parts) {
  const entry = ([className, name, length]) => part("span", {}, part("i", { className }), `${name} `, part("b", {}, lasting(length)));
  return part("div", { id: "split" }, stack(parts), part("div", { className: "legend" }, title, parts.map(entry)));
}

const causes = (seconds) =>
  Object.entries(seconds).filter(([, length]) => length >= 0.05).map(([cause, length]) => [`cause-${cause}`, CAUSES[cause], length * 1e3]);

/** A column is a heading, a row's cell, and the class of one that holds words. The first heads its row. */
function list(columns, rows) {
  const heading = ([name, , className = ""]) => part("th", { scope: "col", className }, name);
  const cell = (row) => ([name, content, className = ""], index) =>
    index ? part("td", { className, attributes: { "data-heading": !className && name } }, content(row)) : part("th", { scope: "row" }, content(row));
  const body = rows.map((row) => part("tr", {}, columns.map(cell(row))));
  return part("table", { className: "list" }, part("thead", {}, part("tr", {}, columns.map(heading))), part("tbody", {}, body));
}

/** The first rows of a long list, and a link to more. `name` holds their number in the address. */
function paged(name, size, rows, draw) {
  const shown = Math.max(size, Number(route().query.get(name)) || 0);
  const more = anchor(withQuery(name, shown + 50), "Show more");
  return [draw(rows.slice(0, shown)), rows.length > shown && part("footer", {}, `${whole(shown)} of ${whole(rows.length)}`, more)];
}

function filter(label) {
  const value = route().query.get("q") ?? "";
  return part("input", { id: "filter", type: "search", placeholder: `${label} ( / )`, ariaLabel: label, attributes: { value } });
}

function filtered(rows, text) {
  const wanted = (route().query.get("q") ?? "").trim().toLowerCase();
  return rows.filter((row) => text(row).toLowerCase().includes(wanted));
}

function findingList(findings) {
  const item = ({ kind, share: lost, summary, advice }) =>
    part("li", {}, part("b", {}, capital(kind.replaceAll("_", " ")), lost > 0 && `, ${share(lost)} of the time`, ". "), summary, " ", withCode(advice));
  return findings.length > 0 && part("ul", { className: "notes" }, findings.map(item));
}

/** Makes `old` look like `next` with the fewest changes, so that focus, scrolling and selected text stay. */
function morph(old, next) {
  const [olds, nexts] = [[...old.childNodes], [...next.childNodes]];
  olds.slice(nexts.length).forEach((child) => child.remove());
  nexts.forEach((child, index) => {
    const own = olds[index];
    if (!own) old.append(child);
    else if (own.nodeName !== child.nodeName || own.id !== child.id) own.replaceWith(child);
    else if (own.isEqualNode(child)) return;
    else if (own.nodeType === Node.TEXT_NODE) own.data = child.data;
    else {
      for (const name of own.getAttributeNames()) if (!child.hasAttribute(name)) own.removeAttribute(name);
      for (const { name, value } of child.attributes) {
        // The content policy allows styles only through the object model.
        if (name === "style") own.style.cssText = child.style.cssText;
        else if (own.getAttribute(name) !== value) own.setAttribute(name, value);
      }
      morph(own, child);
    }
  });
}
