// The page of a run. Three loops ask the server for the status, the curves and the preview, and all rest while the tab
// is hidden. Text from the server goes into the page only as text nodes.

const STATES = {
  starting: ["Starting", "first"],
  training: ["Training", "healthy"],
  watching: ["Watching", "healthy"],
  saving: ["Saving", "first"],
  stopping: ["Stopping", "warning"],
  ended: ["Ended", "first"],
  failed: ["Failed", "error"],
  lost: ["No connection", "error"],
};
const TONES = ["first", "second", "third"];
const MARKS = ["save", "change", "collapse"];
const GRID = 1000; // the side of the square in which the server draws paths
const SECOND = 1000;
const SHEET = { top: 25, left: 12, gap: 4 }; // pixels around the squares of a labelled preview, as in train/sheet.py

const $ = (id) => document.getElementById(id);
const token = new URLSearchParams(location.search).get("token");

let run = null; // the last answer of /api/run
let model = null; // that of /api/model
let charts = null; // that of /api/curves
let isLost = false;
let isClosed = false; // whether the server has said that it ends
let range = {}; // {} for the whole history, {rows} for its end, or {first, last}
let wanted = { view: "plain", faces: 0, save: null }; // the preview
let shown = null; // {wanted, iteration} of the picture on the page
let pointer = null; // {from, at}, in fractions of a chart's width. `from` is set during a drag
const pressed = new Set(); // the buttons whose request is on its way

const isLive = () => run && !isLost && !["ended", "failed"].includes(run.state);

// Talking to the server

class Refusal extends Error {}

async function ask(route, parameters = {}, { method, signal } = {}) {
  const query = new URLSearchParams(token ? { ...parameters, token } : parameters);
  const response = await fetch(`api/${route}?${query}`, { method, signal });
  if (response.status === 400 || response.status === 409) throw new Refusal((await response.json()).error);
  if (!response.ok) throw new Error(response.statusText);
  return response;
}

// A run with slow steps has less news, and probably shares its processor with this browser, so it is asked less often.
const slowness = () => Math.min(Math.max(1 / (run?.steps_per_second || 1), 1), 3);

// Calls `step` again and again while the tab is visible. Returns a function that abandons a step and begins the next.
function repeat(pause, step) {
  let timer, controller;
  async function restart() {
    clearTimeout(timer);
    controller?.abort();
    if (document.hidden || isClosed) return;
    const { signal } = (controller = new AbortController());
    try {
      await step(signal);
    } catch (error) {
      if (!signal.aborted && !isLost) console.warn(error); // the status loop reports a lost connection
    }
    if (!signal.aborted) timer = setTimeout(restart, pause * slowness());
  }
  document.addEventListener("visibilitychange", restart);
  return restart;
}

let modelVersion = null;
let isAwaitingEnd = false;

const refreshStatus = repeat(SECOND, async (signal) => {
  try {
    const patience = { signal: AbortSignal.timeout(15 * SECOND) };
    const answer = await (await ask("run", {}, patience)).json();
    if (signal.aborted || isClosed) return;
    [run, isLost] = [answer, false];
    if (!isAwaitingEnd) awaitEnd();
    // A watched model's description is complete only once its save has been drawn.
    const version = `${run.saved_iteration} ${run.snapshot}`;
    if (version !== modelVersion || model.is_watched) {
      const isFirst = !model;
      showModel(await (await ask("model", {}, patience)).json());
      modelVersion = version;
      if (isFirst) [refreshCurves(), refreshPreview()];
    }
  } catch {
    isLost = !isClosed;
  }
  showStatus();
});

// The server answers this only as it ends, so even a hidden tab learns that the run is over.
async function awaitEnd() {
  isAwaitingEnd = true;
  try {
    [run, isClosed, isLost] = [await (await ask("end")).json(), true, false];
    showStatus();
  } catch {
    setTimeout(() => (isAwaitingEnd = false), 5 * SECOND);
  }
}

// The status

const count = (number) => number.toLocaleString("en");
const figure = (number, digits) => (number === null ? "NaN" : String(Number(number.toPrecision(digits))));

function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (minutes < 1) return `${Math.max(Math.round(seconds), 0)} s`;
  if (hours < 1) return `${minutes} min`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Fills an element only if `content` has changed, so that a selection or the focus in it lasts.
function fill(parent, content, children) {
  const key = JSON.stringify(content);
  if (parent.filledWith !== key) parent.replaceChildren(...children());
  parent.filledWith = key;
}

function showFact(id, value, detail) {
  $(id).parentElement.hidden = !value;
  fill($(id), [value, detail], () => [value || "", " ", element("small", detail || "")]);
}

function showStatus() {
  const isOver = run && ["ended", "failed"].includes(run.state);
  const [label, tone] = STATES[isLost && !isOver ? "lost" : run.state];
  fill($("state"), label, () => [label]);
  $("state").className = `badge ${tone}`;
  showNotices(isOver);
  enableControls();
  if (!run || !model) return;
  document.title = [isLive() ? !document.hidden && count(run.iteration) : label, model.name].filter(Boolean).join(" · ");
  const about = [model.family, run.device].filter(Boolean).join(" · ");
  fill($("about"), about, () => [about]);
  const speed = isLive() && run.steps_per_second;
  showFact("iteration", count(run.iteration), run.last && `of ${count(run.last)}`);
  showFact("speed", speed && figure(Math.max(speed, 1 / speed), 3), speed >= 1 ? "steps/s" : "s a step");
  showFact("left", speed && run.seconds_left !== null && duration(run.seconds_left));
  const age = isLive() && run.saved_ago !== null && (run.saved_ago < 60 ? "just now" : `${duration(run.saved_ago)} ago`);
  showFact("saved", run.saved_iteration !== null && count(run.saved_iteration), age);
  showFact("score", run.score !== null && figure(run.score, 4));
  showFact("memory", isLive() && run.memory && figure(run.memory / 1e9, 2), "GB");
  $("progress").hidden = !(run.last > run.first);
  if (run.last > run.first) $("progress").value = (run.iteration - run.first) / (run.last - run.first);
}

function showNotices(isOver) {
  const notices = (run?.warnings ?? []).slice(-3).map((text) => [text, "warning"]);
  if (isOver) {
    const saved = run.saved_iteration === null ? "" : ` Iteration ${count(run.saved_iteration)} is saved.`;
    const ended = model?.is_watched ? "ckpt no longer watches this model." : `The run has ended.${saved}`;
    notices.unshift(run.error ? [`The run has failed. ${run.error}`, "error"] : [ended, "first"]);
  } else if (isLost) {
    notices.unshift(["The connection is lost, or the run is over. This page keeps trying.", "error"]);
  }
  fill($("notices"), notices, () => notices.map(([text, tone]) => element("p", text, `card finding ${tone}`)));
}

function enableControls() {
  for (const id of ["save", "snapshot", "stop"]) {
    $(id).disabled = !isLive() || run.state === "stopping" || pressed.has(id);
  }
  const canAsk = !isLost && !isClosed;
  for (const control of [...$("ranges").children, $("earlier")]) control.disabled = !canAsk;
  for (const button of $("views").children) button.disabled = !isLive();
  $("faces").disabled = !isLive() || $("picture").classList.contains("stale");
}

function showModel(answer) {
  model = answer;
  fill($("name"), model.name, () => [model.name]);
  $("save").hidden = model.is_watched;
  $("stop").textContent = model.is_watched ? "Stop watching" : "Save and stop";
  fill($("options"), model.options, () =>
    model.options.map(([name, value]) => {
      const row = element("div", "", /^(False|0|0\.0|n|none|None)$/.test(value) ? "off" : "");
      row.append(element("dt", name), element("dd", value));
      return row;
    }),
  );
  $("preview").classList.toggle("empty", Boolean(model.no_preview));
  if (model.no_preview) $("caption").textContent = model.no_preview;
  const views = Object.keys(model.views);
  fill($("views"), views, () =>
    (views.length > 1 ? views : []).map((view) =>
      Object.assign(element("button", view), { onclick: () => choosePreview({ view, save: null }) }),
    ),
  );
  $("faces").hidden = model.face_sets < 2;
  showPreviewChoice();
}

// The buttons

let toastTimer;

function toast(text) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 6 * SECOND);
}

async function press(id, describe) {
  pressed.add(id);
  enableControls();
  try {
    const answer = await (await ask(id, { wait: 600 }, { method: "POST" })).json();
    if (answer.done) toast(describe(answer));
  } catch (error) {
    toast(error instanceof Refusal ? error.message : "No answer came from ckpt.");
  }
  pressed.delete(id);
  refreshStatus();
}

$("save").onclick = () => press("save", ({ iteration }) => `Saved iteration ${count(iteration)}.`);
$("snapshot").onclick = () => press("snapshot", ({ id, iteration }) => `Kept iteration ${count(iteration ?? 0)} as ${id}.`);
$("stop").onclick = () => confirm(`${$("stop").textContent}? This page cannot start it again.`) && press("stop");

// The preview

const refreshPreview = repeat(2 * SECOND, async (signal) => {
  if (!model || model.no_preview || isLost) return;
  const asked = wanted;
  const isShown = () => shown?.wanted === asked;
  const fetchPicture = async (route, parameters) => {
    const response = await ask(route, { ...parameters, shown: isShown() ? shown.iteration : "" }, { signal });
    if (response.status === 200) await showPicture(response, asked);
  };
  try {
    if (asked.save !== null) return isShown() || (await fetchPicture("saved.png", { iteration: asked.save }));
    const { view, faces } = asked;
    // First whatever is already drawn. The server puts a fresh one off for as long as it would slow training down.
    if (!isShown()) await fetchPicture("preview.png", { view, faces, wait: 0 });
    if (!isShown() || (isLive() && shown.iteration !== run.iteration)) {
      await fetchPicture("preview.png", { view, faces, wait: 30 });
    }
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (isLive()) $("caption").textContent = error.message;
    $("picture").classList.remove("stale");
  }
});

async function showPicture(response, asked) {
  const [picture, blob] = [$("picture"), await response.blob()];
  if (asked !== wanted) return;
  shown = { wanted, iteration: Number(response.headers.get("x-iteration")) };
  URL.revokeObjectURL(picture.src);
  picture.src = URL.createObjectURL(blob);
  picture.classList.remove("stale");
  $("caption").textContent = `${asked.save === null ? "Iteration" : "Save of iteration"} ${count(shown.iteration)}`;
  enableControls();
}

// The headings that are drawn in a preview shrink with it, so they are cropped off and set as text.
$("picture").onload = ({ target: picture }) => {
  const { naturalWidth: width, naturalHeight: height } = picture;
  const known = model.views[shown.wanted.view] ?? [];
  const isLabelled = known.length && (height - SHEET.top) % ((width - SHEET.left) / known.length) === 0;
  const { top, left, gap } = isLabelled ? SHEET : { top: 0, left: 0, gap: 0 };
  const share = (pixels) => `${(100 * pixels) / (width - left - gap)}%`;
  Object.assign(picture.style, { width: share(width), margin: [-top, 0, -gap, -left].map(share).join(" ") });
  $("headings").replaceChildren(...(isLabelled ? known : []).map((heading) => element("span", heading)));
  $("sheet").style.setProperty("--aspect", width / height);
  $("sheet").hidden = false;
};

function choosePreview(changes) {
  wanted = { ...wanted, ...changes };
  $("picture").classList.add("stale");
  showPreviewChoice();
  enableControls();
  refreshPreview();
}

// The slider has a stop for each save, and a last one for the newest weights.
function showPreviewChoice() {
  for (const button of $("views").children) button.ariaPressed = button.textContent === wanted.view;
  const place = model.saves.findIndex((iteration) => wanted.save !== null && iteration >= wanted.save);
  $("slider").hidden = Boolean(model.no_preview) || model.saves.length <= (model.is_watched ? 1 : 0);
  Object.assign($("earlier"), { max: model.saves.length, value: place < 0 ? model.saves.length : place });
}

$("faces").onclick = () => choosePreview({ faces: (wanted.faces + 1) % model.face_sets, save: null });
$("earlier").oninput = ({ target }) => choosePreview({ view: "plain", faces: 0, save: model.saves[target.value] ?? null });
$("sheet").onclick = () => $("sheet").classList.toggle("large");

// The curves

let curvesVersion = null;

const refreshCurves = repeat(2 * SECOND, async (signal) => {
  if (!run || isLost) return;
  const ticks = Math.floor($("curves").clientWidth / 80);
  const version = JSON.stringify([range, ticks, run.iteration, run.saved_iteration, run.state]);
  if (version === curvesVersion) return;
  charts = await (await ask("curves", { ...range, ticks }, { signal })).json();
  curvesVersion = version;
  showCurves();
});

function chooseRange(chosen) {
  range = chosen;
  for (const button of $("ranges").children) {
    button.ariaPressed = !("first" in range) && button.value === String(range.rows ?? "");
  }
  refreshCurves();
}

function svg(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

const iterationsShown = () => charts.last - charts.first + 1;
const iterationAt = (fraction) => Math.min(charts.first + Math.floor(fraction * iterationsShown()), charts.last);

function showCurves() {
  const { curves } = charts;
  // The run reports its own saves. Those of earlier runs are known by their previews.
  const saves = (model?.saves ?? []).filter((iteration) => charts.first <= iteration && iteration <= charts.last);
  const marks = [...(charts.marks ?? []), ...saves.map((iteration) => ({ iteration, kind: "save" }))];
  fill($("curves"), curves.length, () => curves.map((_, number) => newCurve(number)));
  for (const kind of MARKS) $("losses").querySelector(`.legend .${kind}`).hidden = !marks.some((each) => each.kind === kind);
  if (!curves.length) return;
  const [first, last] = charts.whole;
  for (const button of $("ranges").children) button.hidden = Number(button.value) > last - first;
  $("span").textContent = "first" in range ? `${count(charts.first)} to ${count(charts.last)}` : "Drag to zoom";
  curves.forEach((curve, number) => drawCurve($("curves").children[number], curve, marks));
  showPointer();
}

function drawCurve(article, { title, chart }, marks) {
  const part = (selector) => article.querySelector(selector);
  part("h3").textContent = title;
  part(".chart").ariaLabel = `${title} from iteration ${count(charts.first)} to ${count(charts.last)}`;
  for (const name of ["band", "line", "alarms"]) part(`.${name}`).setAttribute("d", chart?.[name] ?? "");
  part(".ticks").replaceChildren(
    ...(chart?.values ?? []).flatMap(({ percent, label }) => [
      svg("line", { class: "grid", x2: "100%", y1: `${percent}%`, y2: `${percent}%` }),
      svg("text", { x: -8, y: `${percent}%`, dy: 4, "text-anchor": "end" }, label),
    ]),
    ...(chart?.iterations ?? []).map(({ percent, label }) =>
      svg("text", { x: `${percent}%`, y: "100%", dy: 18, "text-anchor": "middle" }, label),
    ),
  );
  for (const kind of MARKS) {
    const places = marks.filter((each) => each.kind === kind).map((each) => each.iteration - charts.first + 0.5);
    const strokes = places.map((place) => `M${(GRID * place) / iterationsShown()} ${GRID}V${kind === "save" ? 0.95 * GRID : 0}`);
    part(`.mark.${kind}`).setAttribute("d", strokes.join(""));
  }
}

// Shows the cursor or the dragged range on all charts, and each loss there. Without a pointer, shows the last losses.
function showPointer() {
  const bucket = pointer ? charts.ends.findIndex((end) => end >= iterationAt(pointer.at)) : -1;
  const cursor = pointer ? `M${GRID * (pointer.from ?? pointer.at)} 0V${GRID}H${GRID * pointer.at}V0z` : "";
  charts.curves.forEach(({ medians }, number) => {
    const article = $("curves").children[number];
    article.querySelector(".cursor").setAttribute("d", cursor);
    article.querySelector(".where").textContent = pointer ? `at ${count(charts.ends[bucket])}` : "";
    article.querySelector("b").textContent = figure(medians.at(bucket), 4);
  });
}

function newCurve(number) {
  const article = $("curve").content.firstElementChild.cloneNode(true);
  const plot = article.querySelector(".plot");
  const placeOf = (event) => {
    const box = plot.getBoundingClientRect();
    return Math.min(Math.max((event.clientX - box.left) / box.width, 0), 1);
  };
  const point = (where) => {
    pointer = where;
    showPointer();
  };
  plot.onpointerdown = (event) => {
    if (event.button || isClosed) return;
    plot.setPointerCapture(event.pointerId);
    point({ from: placeOf(event), at: placeOf(event) });
  };
  plot.onpointermove = (event) => point({ ...pointer, at: placeOf(event) });
  plot.onpointerup = () => {
    const { from, at } = pointer ?? {};
    if (Math.abs(at - from) > 0.02) chooseRange({ first: iterationAt(Math.min(from, at)), last: iterationAt(Math.max(from, at)) });
    point(null);
  };
  plot.onpointerleave = plot.onpointercancel = () => point(null);
  plot.ondblclick = () => chooseRange({});
  article.classList.add(TONES[number % TONES.length]);
  return article;
}

for (const button of $("ranges").children) button.onclick = () => chooseRange(button.value ? { rows: button.value } : {});
document.addEventListener("visibilitychange", () => run && showStatus()); // a hidden tab's iteration would go stale
refreshStatus();
