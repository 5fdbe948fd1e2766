// One job, one of its incidents, and one of its captures.

/** What an incident cost, as parts for `split`. One that ended its attempt also cost the way back to where it was. */
function cost(job, incident) {
  if (incident.kind === "slowdown") return [];
  const index = job.attempts.findLastIndex((attempt) => attempt.began <= incident.time);
  const next = job.attempts[index]?.phase === "failed" && incident.kind !== "pause" && job.attempts[index + 1];
  const { restart, startup, compilation, redone } = next ? next.seconds : {};
  // The time since a crash is the restart's.
  const stalled = next && incident.kind === "crash" ? 0 : incident.duration_ms / 1e3;
  return causes({ stalled, restart, startup, compilation, redone });
}

const total = (parts) => lasting(sum(parts.map(([, , length]) => length)) || null);

function captureState({ state, phase, tally }) {
  if (state !== "running") return tag({ succeeded: "healthy", partial: "bottleneck", failed: "stalled" }[state] ?? "quiet", state);
  const value = tally.ready + 2 * tally.armed + 3 * tally.spooled + 4 * (tally.captured + tally.failed);
  return [part("progress", { ariaLabel: "Progress", attributes: { max: 4 * tally.expected, value } }), phase];
}

function jobView(job) {
  const { tone, word, incident } = condition(job);
  const isLive = job.state !== "gone";
  const buttons = isLive && [action("trace", "Capture 5 steps"), job.state && action("stacks", "Take stacks")];
  const verdict = { verdict: word, tone, controls: buttons, title: job.job };
  const lost = causes(job.seconds);
  const incidentColumns = [
    ["Began", (one) => anchor(incidentAddress(job.job, one), date(one.time))],
    ["Incident", (one) => tag(TONES[one.kind], one.kind + (one.ongoing ? ", ongoing" : one.aborted ? ", aborted" : "")), "text tight"],
    ["Lasted", (one) => lasting(one.duration_ms)],
    ["Cost", (one) => total(cost(job, one))],
    ["Cause", (one) => one.blame, "text wide"],
  ];
  const attemptColumns = [
    ["Attempt", (one) => `Attempt ${one.number}`],
    ["Phase", (one) => tag(one.phase === "failed" ? "stalled" : one.phase === "training" && isLive ? "healthy" : "quiet", one.phase), "text tight"],
    ["Began", (one) => date(one.began)],
    ["Lasted", (one) => lasting((one.ended ?? job.heard) - one.began)],
    ["Last step", (one) => whole(one.last_step)],
    ["Its time", (one) => stack(causes(one.seconds)), "text wide"],
  ];
  const rankColumns = [
    ["Rank", (one) => `Rank ${one.rank}`],
    ["Host", (one) => one.host, "text"],
    ["Step", (one) => whole(one.step)],
    ["Idle", (one) => (one.gone ? tag("stalled", "gone") : ms(one.idle_ms))],
    ["Devices wait for it", (one) => share(one.host_share)],
  ];
  const captureColumns = [
    ["Taken", (one) => anchor(captureAddress(job.job, one.id), date(one.created))],
    ["State", captureState, "text tight"],
    ["Of", (one) => (one.is_stacks ? "stacks" : "traces")],
    ["Hosts", ({ tally }) => `${whole(tally.captured)} of ${whole(tally.expected)}`],
    ["Finding", (one) => one.finding ?? one.message, "text wide"],
  ];
  const section = (id, title, columns, rows, none) => card(id, title, null, rows.length ? paged(id, 10, rows, (rows) => list(columns, rows)) : empty(none));
  return [
    summary(verdict,
      incident && hint(anchor(incidentAddress(job.job, incident), incident.sentence)),
      word === "silent" && hint(`No rank has reported for ${lasting(job.now - job.heard)}. The job may have ended, or be cut off.`),
      !job.state && hint("Start it under ", part("code", {}, "sliceprof run"), " to see its steps and incidents here."),
      refusal && part("p", { className: "problem", role: "alert" }, refusal),
      figures([[whole(job.step), "step"], [ms(job.step_time_ms), "a step"], [share(job.goodput), "goodput"], [whole(job.ranks || null), job.ranks === 1 ? "rank" : "ranks"]],
        lost.length > 0 && split("Its time:", lost)),
      findingList(job.findings)),
    job.state && [lifeCard(job), section("incidents", "Incidents", incidentColumns, job.incidents.toReversed(), "There has been none.")],
    job.attempts.length > 0 && section("attempts", "Attempts", attemptColumns, job.attempts.toReversed()),
    section("captures", "Captures", captureColumns, job.captures, "There is none."),
    isLive && job.worst_ranks.length > 0 && card("ranks", job.ranks > job.worst_ranks.length ? "The ranks that are gone, or waited for most" : "Ranks now", null, list(rankColumns, job.worst_ranks)),
  ];
}

function incidentView(job, capture) {
  const incident = findIncident(job);
  if (!incident) return problemView(`${job.job} has no such incident on record. The latest 200 are kept.`);
  const parts = cost(job, incident);
  const attempt = job.attempts.findLast((one) => one.began <= incident.time);
  const nodes = incident.nodes.filter((node, index) => !incident.hosts[index].startsWith(node));
  return [
    summary({ tone: TONES[incident.kind], verdict: `${incident.kind} · ${incident.ongoing ? "ongoing" : "over"}`, title: incident.sentence },
      capture?.summary?.findings.slice(0, 1).map(({ advice }) => hint(withCode(advice))),
      incident.aborted && hint("The job was ended, as its ", part("code", {}, "--abort-after"), " asks."),
      figures([[date(incident.time), "began"], [lasting(incident.duration_ms), incident.ongoing ? "so far" : "lasted"], [whole(attempt?.number), "attempt"],
        [[...new Set(nodes)].slice(0, 3).join(", "), "node"], [parts.length > 1 && total(parts), "cost"]], parts.length > 1 && split("Cost:", parts))),
    incident.capture_id && (capture ? captureCards(capture, true) : card("capture", "Capture", null, empty(capture === null ? `Capture ${incident.capture_id} is no longer kept.` : "Loading…"))),
  ];
}

const findIncident = (job) => job.incidents.find((one) => String(one.time) === route().incident);

function captureView(capture) {
  const { summary: found, state } = capture;
  const title = capture.finding ?? capture.message ?? (state === "running" ? `Taking ${capture.is_stacks ? "the stacks" : "a capture"}…` : `The capture has ${state}.`);
  return [
    summary({ tone: found?.verdict ?? (state === "failed" ? "stalled" : ""), verdict: found?.verdict ?? state, title },
      state === "running" && hint(captureState(capture), `, ${whole(capture.tally.captured)} of ${count(capture.tally.expected, "host")} done`),
      capture.is_stacks && found?.findings.map(({ advice }) => hint(withCode(advice)))),
    captureCards(capture, false),
  ];
}

function captureCards(capture, hasFinding) {
  const { summary: found, tally } = capture;
  const group = (one) => part("section", { className: one.is_at_fault ? "group at-fault" : "group" },
    part("header", {}, part("h2", {}, one.title), part("span", { className: "hint" }, one.figures)),
    part("p", {}, one.summary),
    part("ol", { className: "frames", ariaLabel: "Frames, innermost first" }, one.frames.map(({ name, place, is_framework }) =>
      part("li", { className: is_framework ? "jax" : "" }, part("b", {}, name), " ", part("span", {}, place)))));
  const parts = (host) => ["compute", "wait", "other"].map((name, index) => [name, name, host.parts_ms[index]]);
  const longest = Math.max(0, ...(found?.hosts ?? []).map((host) => sum(host.parts_ms)));
  const columns = [
    ["Host", (host) => [host.name, " ", host.is_at_fault && tag("stalled", "at fault")]],
    ...["Compute", "Wait", "Other"].map((name, index) => [name, (host) => ms(host.parts_ms[index])]),
    ["Typical step", (host) => stack(parts(host), longest), "text wide"],
  ];
  const report = capture.has_report && anchor(`ui/report?id=${encodeURIComponent(capture.id)}`, "Open the full report →");
  const notes = [capture.finding && capture.message, ...capture.warnings, ...(found?.notes ?? [])].filter(Boolean);
  return [
    found?.groups.map(group),
    card("capture", `Capture ${capture.id}`, report,
      hasFinding && part("p", {}, capture.finding ?? capture.message),
      hint(`${date(capture.created)}, ${whole(tally.captured)} of ${count(tally.expected, "host")}, ${capture.trigger ? `because ${capture.trigger}` : `asked for by ${capture.caller}`}.`),
      capture.path && part("pre", {}, `sliceprof fetch ${capture.id} --logdir logs && sliceprof report logs`),
      !capture.is_stacks && found && findingList(found.findings),
      notes.length > 0 && part("ul", { className: "notes" }, notes.map((note) => part("li", {}, note)))),
    found?.hosts.length > 0 && card("hosts-of-capture", "Hosts, those that wait least first", null, paged("hosts", 16, found.hosts, (rows) => list(columns, rows))),
  ];
}
