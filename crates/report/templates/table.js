// Sorts, groups and filters the rows that the page came with.

/** Case, spaces and punctuation do not count. */
const plain = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");

/** Commas separate alternatives. Each is tried whole, and then word by word. */
function matching(rows, filter) {
  const having = (words) => rows.filter((row) => words.every((word) => row.terms.some((term) => term.includes(plain(word)))));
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
    const labels = [...element.querySelectorAll(".tag, small")].map((label) => label.textContent);
    return { element, name, slice, role, terms: [name, slice, role, ...labels].map(plain) };
  });
  const valueOf = (row, header) => Number(row.element.cells[header.cellIndex]?.dataset.value);
  let arranged;

  function sorted(header, sign) {
    if (!header) return rows;
    if (header === headers[0]) return rows.toSorted((a, b) => sign * natural(a.name, b.name));
    const known = (row) => !Number.isNaN(valueOf(row, header));
    return [...rows.filter(known).sort((a, b) => sign * (valueOf(a, header) - valueOf(b, header))), ...rows.filter((row) => !known(row))];
  }

  function heading(title, members) {
    const means = headers.filter((header) => ["compute", "wait", "other"].includes(header.dataset.sort)).flatMap((header) => {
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
    const content = document.createDocumentFragment();
    for (const [title, members] of [...groups].sort(([a], [b]) => natural(a, b))) {
      const visible = members.filter((row) => found.has(row));
      if (title && visible.length) content.append(heading(title, visible));
      for (const row of members) content.append(Object.assign(row.element, { hidden: !found.has(row) }));
    }
    body.replaceChildren(content);
    byId("no-hosts").hidden = found.size > 0;
    byId("no-hosts").textContent = `No host matches “${filter.trim()}”. Try part of a name, a slice, a role or a cause.`;
    byId("host-count").textContent = found.size < rows.length ? `Showing ${found.size} of ${count(rows.length, "host")}.` : "";
  }

  for (const header of headers) {
    const key = header.dataset.sort;
    const order = header === headers[0] ? [key, `-${key}`] : [`-${key}`, key];
    header.onclick = () => go({ sort: order[order.indexOf(address().get("sort")) + 1] }, { replace: true });
  }
  for (const { element, name } of rows) element.querySelector("a")?.setAttribute("href", `#${new URLSearchParams({ host: name })}`);
  body.onclick = (event) => {
    const row = event.target.closest("tr[data-host]");
    if (!row || event.ctrlKey || event.metaKey || !getSelection().isCollapsed) return;
    event.preventDefault();
    go({ host: row.dataset.name, step: null, finding: null });
    showTimeline();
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
    for (const row of rows) markCurrent(row.element, row.name === chosen.host?.name);
  };
}
