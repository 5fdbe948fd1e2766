// The passes, and under each the model's layers. A frame is as wide as its time, and opens to fill the width.

const FRAME_HEIGHT = 21;

function flameGraph() {
  const [graph, detail] = [byId("flame"), byId("flame-detail")];
  const whole = { name: "", ms: data.flame.reduce((sum, pass) => sum + pass.ms, 0), children: data.flame };
  let drawn;

  function about(frame, path) {
    const share = `${((100 * frame.ms) / whole.ms).toFixed(1)}% of the time in ops`;
    const line = frame.source && `${frame.children.length ? "largest line " : ""}${frame.source}`;
    return [path.join(" / "), `${time(frame.ms * 1e6)} a step`, share, frame.op, frame.resource, line].filter(Boolean).join(" · ");
  }

  function button(frame, path, left, width) {
    const style = { left: percent(left), width: percent(width), top: `${(path.length - 1) * FRAME_HEIGHT}px` };
    const pixels = width * graph.clientWidth;
    // A collective that XLA added has the name of whatever primitive needed its data.
    const name = frame.resource === "communication" ? frame.op : frame.name;
    const label = pixels < 30 ? [] : [make("span", {}, name), pixels > 7 * (name.length + 10) ? make("b", {}, time(frame.ms * 1e6)) : ""];
    const className = { communication: "wait", copies: "copies" }[frame.resource] ?? `pass-${path[0]}`;
    const element = make("button", { className, style, tabIndex: -1, ariaLabel: about(frame, path) }, ...label);
    element.onclick = () => go({ scope: path.join("/") });
    element.onfocus = element.onmouseenter = () => (detail.textContent = element.ariaLabel);
    return Object.assign(element, { depth: path.length, left, right: left + width });
  }

  function within(frame, path, left, width) {
    return frame.children.flatMap((child) => {
      const place = [child, [...path, child.name], left, (width * child.ms) / frame.ms];
      left += place[3];
      return place[3] * graph.clientWidth < 1 ? [] : [button(...place), ...within(...place)];
    });
  }

  graph.onkeydown = (event) => {
    const from = event.target;
    const row = (by) => [...graph.children].filter((other) => other.depth === from.depth + by);
    const overlaps = (other) => other.left < from.right - 1e-9 && from.left < other.right - 1e-9;
    const targets = {
      ArrowLeft: row(0)[row(0).indexOf(from) - 1],
      ArrowRight: row(0)[row(0).indexOf(from) + 1],
      ArrowUp: row(-1).find(overlaps),
      ArrowDown: row(1).find(overlaps),
    };
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Escape") go({ scope: null });
    else if (Object.hasOwn(targets, event.key)) moveTabStop(from, targets[event.key] ?? from).focus();
    else return;
    event.preventDefault();
  };
  byId("flame-all").onclick = () => {
    go({ scope: null });
    graph.firstElementChild.focus();
  };

  return () => {
    const scope = address().get("scope") ?? "";
    const picture = `${graph.clientWidth} ${scope}`;
    if (drawn === picture) return;
    drawn = picture;
    let [frame, path] = [whole, []];
    const opened = [];
    for (const name of scope.split("/")) {
      const child = frame.children.find((child) => child.name === name);
      if (!child) break;
      [frame, path] = [child, [...path, name]];
      opened.push(button(frame, path, 0, 1));
    }
    const [frames, hadFocus] = [[...opened, ...within(frame, path, 0, 1)], graph.contains(document.activeElement)];
    graph.replaceChildren(...frames);
    graph.style.height = `${Math.max(0, ...frames.map((frame) => frame.depth)) * FRAME_HEIGHT}px`;
    const stop = moveTabStop(null, opened.at(-1) ?? frames[0]);
    if (hadFocus) stop.focus({ preventScroll: true });
    detail.textContent = opened.at(-1)?.ariaLabel ?? "Point at a layer for its time and its line, and click to open it.";
    byId("flame-all").hidden = !opened.length;
  };
}
