// The lists of jobs and of nodes.

const NAMES = new Intl.Collator("en", { numeric: true });

/** How a job is doing. The higher the `urgency`, the sooner someone should look. */
function condition(job) {
  const incident = ["hang", "crash", "slowdown", "pause"].flatMap((kind) => job.open.filter((one) => one.kind === kind))[0];
  const [urgency, tone, word] =
    incident?.kind === "hang" ? [9, "stalled", "hangs"]
    : incident?.kind === "crash" ? [9, "stalled", "crashed"]
    : incident?.kind === "slowdown" ? [7, "bottleneck", "slowed"]
    : incident ? [6, "bottleneck", "paused"]
    : job.phase === "failed" ? [job.is_recent ? 8 : 1, "stalled", "failed"]
    : job.phase === "finished" || job.phase === "stopped" ? [0, "quiet", job.phase]
    : job.state === "gone" ? [job.is_recent ? 5 : 1, "bottleneck", "silent"]
    : job.findings.length ? [4, "bottleneck", job.phase ?? "running"]
    : job.state ? [3, job.phase === "starting" ? "quiet" : "healthy", job.phase ?? "running"]
    : [2, "quiet", "not watched"];
  return { urgency, tone, word, incident: incident ?? (job.phase === "failed" ? job.last_failure : null) };
}

function jobsView({ jobs, now }) {
  if (!jobs.length) {
    return [summary({ verdict: "No jobs", title: "No job that you may see has reported yet." },
      hint("Put this before your job's command, on every host. The job appears here within seconds."),
      part("pre", {}, `sliceprof run --coordinator ${location.origin} --job train -- python train.py`),
      hint("In a Kubernetes pod, ", part("code", {}, "sliceprof run -- python train.py"), " is enough."))];
  }
  const rows = jobs.map((job) => ({ ...job, ...condition(job) }));
  rows.sort((a, b) => b.urgency - a.urgency || (b.ranks - a.ranks) * (a.urgency > 3) || NAMES.compare(a.job, b.job));
  const troubled = rows.filter(({ urgency }) => urgency >= 5);
  const live = rows.filter(({ state }) => state && state !== "gone");
  const tone = troubled[0]?.tone ?? (live.length ? "healthy" : "");
  const title = troubled.length === 1 ? troubled[0].incident?.sentence ?? `${troubled[0].job} is ${troubled[0].word}.`
    : troubled.length ? `${count(troubled.length, "job")} need attention.`
    : live.length ? "No job has an open incident." : "No job is reporting.";
  const tally = (word) => [whole(rows.filter((row) => row.word === word).length || null), word === "hangs" ? "hanging" : word];
  const trouble = (row) =>
    row.incident ? anchor(incidentAddress(row.job, row.incident), row.incident.brief, row.incident.ongoing && ` · ${lasting(row.incident.duration_ms)}`)
    : row.word === "silent" ? `No rank has reported for ${lasting(now - row.heard)}.`
    : row.findings[0]?.summary;
  const goodput = (row) => row.goodput != null && [share(row.goodput), part("span", { className: "stack" }, part("i", { className: "cause-training", style: { width: percent(row.goodput) } }))];
  const columns = [
    ["Job", (row) => anchor(jobAddress(row.job), row.job)],
    ["Phase", (row) => tag(row.tone, row.word), "text tight"],
    ["Ranks", (row) => whole(row.ranks || null)],
    ["Step", (row) => whole(row.step)],
    ["Pace", (row) => ms(row.step_time_ms)],
    ["Goodput", goodput],
    ["Trouble", trouble, "text wide"],
  ];
  const found = filtered(rows, (row) => `${row.job} ${row.word}`);
  const words = ["hangs", "crashed", "slowed", "paused", "silent", "training", "starting", "failed", "stopped", "finished"];
  return [
    summary({ tone, verdict: count(jobs.length, "job"), title }, figures([...words.map(tally), [whole(sum(live.map((row) => row.ranks)) || null), "ranks"]])),
    card("jobs", "Jobs, the worst first", filter("Filter jobs"), found.length ? paged("rows", 50, found, (rows) => list(columns, rows)) : empty("No job matches.")),
  ];
}

function nodesView({ nodes, now }) {
  const [first] = nodes;
  const serious = (node) => node.hang + node.crash + node.slowdown;
  const isRepeated = first && serious(first) > 1;
  const title = !first ? "No incident has named a node."
    : isRepeated ? `${first.node} was named in ${count(serious(first), "incident")} of ${count(first.jobs, "job")}.`
    : "No node was named in more than one hang, crash or slowdown.";
  const tally = (kind) => (node) => whole(node[kind] || null);
  const columns = [
    ["Node", (node) => node.node],
    ["Hangs", tally("hang")], ["Crashes", tally("crash")], ["Slowdowns", tally("slowdown")], ["Pauses", tally("pause")], ["Jobs", tally("jobs")],
    ["Latest", (node) => node.latest.map((one) => part("div", {}, anchor(incidentAddress(one.job, one), `${one.kind} of ${one.job}`), `, ${lasting(now - one.time)} ago: ${one.cause}`)), "text wide"],
  ];
  const found = filtered(nodes, (node) => node.node);
  return [
    summary({ tone: isRepeated ? "bottleneck" : "", verdict: "Nodes", title },
      hint("From the jobs that you may see. The cause may be the job's own code: suspect a node that several jobs name.")),
    first && card("nodes", "Nodes at fault", filter("Filter nodes"), found.length ? paged("rows", 50, found, (rows) => list(columns, rows)) : empty("No node matches.")),
  ];
}
