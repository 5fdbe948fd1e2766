// The address is the only state. Each view is drawn at once from what is known, and again as answers arrive.

const POLL_MS = 2000;
const BUSY_POLL_MS = 400;
const PATIENCE_MS = 8000;
const MAX_ANSWERS = 30;

/** By path: the latest answer, or the `Refused` that came in its place. */
const answers = new Map();
let [caller, isSignedOut, refusal, lastAnswered, timer, turn] = ["", false, "", null, 0, 0];

class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function route() {
  const [path, query] = location.hash.slice(2).split(/\?(.*)/);
  const decode = (text) => new URLSearchParams(`x=${text.replaceAll("&", "%26")}`).get("x");
  const [section, job, kind, id] = path.split("/").map(decode);
  const [incident, capture] = ["incidents", "captures"].map((name) => (kind === name ? id : undefined));
  return { path, query: new URLSearchParams(query), section, job, incident, capture };
}

function withQuery(name, value) {
  const { path, query } = route();
  if (value) query.set(name, value);
  else query.delete(name);
  return `#/${path}${query.size ? `?${query}` : ""}`;
}

async function call(path, method = "GET", body) {
  const sent = body && { body: JSON.stringify(body), headers: { "content-type": "application/json" } };
  const response = await fetch(`ui/${path}`, { method, signal: AbortSignal.timeout(PATIENCE_MS), ...sent });
  const answer = await response.json();
  if (!response.ok) throw new Refused(response.status, answer.error);
  caller = decodeURIComponent(response.headers.get("sliceprof-signed-in-as") ?? "");
  return answer;
}

const capturePath = (id) => `capture?id=${encodeURIComponent(id)}`;

/** What the view at this address is drawn from, the main thing first. */
function needs() {
  const { section, job, incident, capture } = route();
  if (capture) return [capturePath(capture)];
  if (!job) return [section === "nodes" ? "nodes" : "jobs"];
  const path = `job?name=${encodeURIComponent(job)}`;
  const id = incident && answers.get(path)?.incidents && findIncident(answers.get(path))?.capture_id;
  return id ? [path, capturePath(id)] : [path];
}

const problemView = (text) => [summary({ verdict: "Cannot show this", title: capital(text) }, hint(anchor("#/", "All jobs")))];

function signInView() {
  const token = part("input", { id: "token", type: "password", required: true, placeholder: "Token", ariaLabel: "Token", autocomplete: "off" });
  return [summary({ verdict: "Sign in", title: "This coordinator needs your token." },
    part("form", {}, token, part("button", {}, "Sign in")),
    refusal && part("p", { className: "problem", role: "alert" }, refusal),
    hint("It is the one that you give to ", part("code", {}, "--token-file"), ". On Kubernetes, ", part("code", {}, "kubectl create token ACCOUNT --audience sliceprof"), " prints one."))];
}

function navigation() {
  const { section, job, incident, capture } = route();
  const entry = (href, text, isCurrent) => part("a", { href, attributes: { "aria-current": isCurrent && "page" } }, text);
  return part("nav", {}, part("b", {}, "sliceprof"), entry("#/", "Jobs", !job && section !== "nodes"), entry("#/nodes", "Nodes", section === "nodes"),
    job && entry(jobAddress(job), job, !incident && !capture), caller && !isSignedOut && [part("span", {}, caller), action("signOut", "Sign out")]);
}

function draw() {
  const { section, job, incident, capture } = route();
  const [main, second] = needs().map((path) => answers.get(path));
  const view = isSignedOut ? signInView()
    : !main ? [summary({ verdict: "Loading", title: job ?? "…" })]
    : main instanceof Refused ? problemView(main.message)
    : capture ? captureView(main)
    : incident ? incidentView(main, second instanceof Refused ? null : second)
    : job ? jobView(main)
    : section === "nodes" ? nodesView(main) : jobsView(main);
  morph(document.querySelector("main"), part("main", {}, navigation(), view));
  if (byId("life")) paintLife(main);
  document.title = `${job ?? (section === "nodes" ? "Nodes" : "Jobs")} · sliceprof`;
}

async function load(path) {
  const answer = await call(path).catch((error) => {
    if (error instanceof Refused && error.status < 500) return error;
    throw error;
  });
  isSignedOut = answer.status === 401;
  if (isSignedOut) return answers.clear();
  answers.delete(path);
  answers.set(path, answer);
  if (answers.size > MAX_ANSWERS) answers.delete(answers.keys().next().value);
}

async function refresh() {
  const own = ++turn;
  clearTimeout(timer);
  try {
    // An incident's capture is known only once its job has loaded.
    for (let index = 0; index < needs().length && own === turn; index++) {
      await load(needs()[index]);
      if (own === turn) draw();
    }
    [lastAnswered, byId("stale").hidden] = [Date.now(), true];
  } catch (error) {
    const since = lastAnswered ? `This page is stale: it is as of ${date(lastAnswered)}. ` : "";
    const cause = error instanceof Refused ? `${capital(error.message)}.` : "The coordinator does not answer.";
    Object.assign(byId("stale"), { hidden: false, textContent: `${since}${cause} Trying again.` });
  }
  if (own === turn && !document.hidden && !isSignedOut) timer = setTimeout(refresh, document.querySelector("progress") ? BUSY_POLL_MS : POLL_MS);
}

/** Does what the user asked for, or shows why not. */
async function attempt(work) {
  refusal = "";
  await work().catch((error) => (refusal = error instanceof Refused ? `${capital(error.message)}.` : "The coordinator does not answer."));
  draw();
  refresh();
}

async function takeCapture(is_stacks) {
  const { job } = route();
  location.hash = captureAddress(job, (await call("captures", "POST", { job, is_stacks })).id);
}

const ACTIONS = { trace: () => takeCapture(false), stacks: () => takeCapture(true), signOut: () => call("session", "DELETE") };

addEventListener("click", ({ target, detail }) => {
  if (target.dataset.go) location.hash = target.dataset.go;
  // A double click takes one capture.
  if (target.dataset.action && detail < 2) attempt(ACTIONS[target.dataset.action]);
});
addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(() => call("session", "POST", { token: byId("token").value }));
});
addEventListener("input", ({ target }) => {
  if (target.id !== "filter") return;
  history.replaceState(null, "", withQuery("q", target.value));
  draw();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input") || !byId("filter")) return;
  event.preventDefault();
  byId("filter").focus();
});
addEventListener("hashchange", ({ oldURL, newURL }) => {
  const isAnotherView = oldURL.split("#")[1]?.split("?")[0] !== newURL.split("#")[1]?.split("?")[0];
  if (isAnotherView) document.querySelector("main").replaceChildren();
  [refusal, byId("tip").hidden] = ["", true];
  draw();
  if (isAnotherView) document.querySelector("h1").focus();
  refresh();
});
addEventListener("resize", draw);
document.addEventListener("visibilitychange", refresh);
draw();
refresh();
