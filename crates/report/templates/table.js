// Sorts, groups and filters the rows that the page came with.

// Laying out thousands of rows takes a second, so they are shown as the reader scrolls towards them.
const [SHORT_TABLE, ROWS_AT_ONCE] = [100, 30];

/** Case, spaces and punctuation do not count. */
const plain = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

/** Commas separate alternatives. Each is tried whole, and then word by word. */
function matching(rows, filter) {
  const having = (texts) => {
    const words = texts.map(plain);
    return rows.filter((row) => words.every((word) => row.terms.some((term) => term.includes(word))));
  };
  const alternatives = filter.split(",").filter(plain);
  const found = alternatives.map((text) => [having([text]), having(text.split(/[\s*]+/))].find((rows) => rows.length) ?? []);
  return new Set(alternatives.length ? found.flat() : rows);
}

function hostTable() {
  const body = document.querySelector("#hosts tbody");
  const headers = [...document.querySelectorAll("#hosts th[data-sort]")];
  const natural = new Intl.Collator("en", { numeric: true }).compare;
  const rows = [...body.rows].map((element) => {
    const { name, slice = "", role = "" } = element.dataset;
    const labels = [...element.querySelectorAll(".tag, small, .text")].map((label) => label.textContent);
    if (element.querySelector(".text")) labels.push("no trace", "missing", "absent");
    return { element, link: element.querySelector("a"), name, slice, role, terms: [name, slice, role, ...labels].map(plain) };
  });
  const valueOf = (row, header) => Number(row.element.cells[header.cellIndex]?.dataset.value);
  const byName = new Map(rows.map((row) => [row.name, row]));
  const links = () => [...body.querySelectorAll("tr:not([hidden]) a")];
  let arranged, order, current, tabStop;
  let later = [];

  function sorted(header, sign) {
    if (!header) return rows;
    if (header === headers[0]) return rows.toSorted((a, b) => sign * natural(a.name, b.name));
    const known = (row) => !Number.isNaN(valueOf(row, header));
    return [...rows.filter(known).sort((a, b) => sign * (valueOf(a, header) - valueOf(b, header))), ...rows.filter((row) => !known(row))];
  }

  function reveal(count) {
    for (const element of later.splice(0, count)) element.classList.remove("later");
  }

  function heading(title, members) {
    const means = headers.filter((header) => ["compute", "copies", "wait", "other"].includes(header.dataset.sort)).flatMap((header) => {
      const values = members.map((row) => valueOf(row, header)).filter((value) => !Number.isNaN(value));
      return values.length ? `${header.dataset.sort} ${time(values.reduce((a, b) => a + b) / values.length)}` : [];
    });
    const figures = make("span", {}, ["", count(members.length, "host"), ...means].join(" · "));
    return make("tr", { className: "group" }, make("th", { colSpan: headers.length + 1, scope: "rowgroup" }, title, figures));
  }

  function arrange(sort, group, filter) {
    const header = headers.find((header) => header.dataset.sort === sort.replace(/^-/, ""));
    const descends = sort.startsWith("-");
    for (const other of headers) other.removeAttribute("aria-sort");
    header?.setAttribute("aria-sort", descends ? "descending" : "ascending");

    const found = matching(rows, filter);
    const groups = Map.groupBy(sorted(header, descends ? -1 : 1), (row) => (group ? row[group] || `no ${group}` : ""));
    const elements = [...groups].sort(([a], [b]) => natural(a, b)).flatMap(([title, members]) => {
      const visible = members.filter((row) => found.has(row));
      for (const row of members) row.element.hidden = !found.has(row);
      return [...(title && visible.length ? [heading(title, visible)] : []), ...members.map((row) => row.element)];
    });
    const shown = elements.filter((element) => !element.hidden);
    const first = shown.length > SHORT_TABLE ? ROWS_AT_ONCE : SHORT_TABLE;
    shown.forEach((element, index) => element.classList.toggle("later", index >= first));
    later = shown.slice(first);
    if (group || order !== sort) body.replaceChildren(...elements);
    order = group ? undefined : sort;
    tabStop = moveTabStop(tabStop, links()[0]);
    byId("no-hosts").hidden = found.size > 0;
    byId("no-hosts").textContent = `No host matches “${filter.trim()}”. Try part of a name, a slice, a role or a cause.`;
    byId("host-count").textContent = found.size < rows.length ? `Showing ${found.size} of ${count(rows.length, "host")}.` : "";
  }

  for (const header of headers) {
    const key = header.dataset.sort;
    const order = header === headers[0] ? [key, `-${key}`] : [`-${key}`, key];
    header.onclick = () => go({ sort: order[order.indexOf(address().get("sort")) + 1] }, { replace: true });
  }
  for (const { link, name } of rows) link?.setAttribute("href", `#${new URLSearchParams({ host: name })}`);
  body.onclick = (event) => {
    const row = event.target.closest("tr[data-host]");
    if (!row || event.ctrlKey || event.metaKey || !getSelection().isCollapsed) return;
    event.preventDefault();
    go({ host: row.dataset.name, step: null, finding: null, show: selection().metric });
    showTimeline();
  };
  body.onkeydown = (event) => {
    const by = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -rows.length, End: rows.length }[event.key];
    if (!by || event.altKey || event.ctrlKey || event.metaKey) return;
    const all = links();
    tabStop = moveTabStop(tabStop, all[clamp(all.indexOf(event.target) + by, all)]);
    reveal(later.indexOf(tabStop.closest("tr")) + 1);
    tabStop.focus();
    event.preventDefault();
  };
  body.closest(".scroll").onscroll = ({ target: box }) => {
    if (box.scrollTop + 3 * box.clientHeight > box.scrollHeight) reveal(ROWS_AT_ONCE);
  };
  byId("filter").oninput = ({ target }) => go({ filter: target.value }, { replace: true });
  byId("group")?.addEventListener("change", ({ target }) => go({ group: target.value }, { replace: true }));

  return (chosen) => {
    const [sort, asked, filter] = ["sort", "group", "filter"].map((key) => address().get(key) ?? "");
    const group = [...(byId("group")?.options ?? [])].some((option) => option.value === asked) ? asked : "";
    if (byId("filter").value !== filter) byId("filter").value = filter;
    if (byId("group")) byId("group").value = group;
    const arrangement = JSON.stringify([sort, group, filter]);
    if (arranged !== arrangement) arrange(sort, group, filter);
    arranged = arrangement;
    if (current) markCurrent(current.element, false);
    current = byName.get(chosen.host?.name);
    if (current) markCurrent(current.element, true);
  };
}
